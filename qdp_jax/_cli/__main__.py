import sys

from qdp_jax._cli import main

sys.exit(main())
