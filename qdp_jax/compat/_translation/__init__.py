"""Any tool's circuits, gate by gate, as `Circuit`s that take few calls to build."""
