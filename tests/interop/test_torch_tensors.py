import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import qdp_jax
from qdp_jax._interop import tensors_in, tensors_out
from tests import oracle
from tests.interop.common import ROOT, Producer, each_place, python

torch = pytest.importorskip("torch")

AWKWARD = {
    "plain": lambda t: t,
    "parameter": torch.nn.Parameter,
    "in a graph": lambda t: t.requires_grad_() * 1,
    "transposed": lambda t: t.T.contiguous().T,
    "with gaps": lambda t: t.repeat_interleave(2, 1)[:, ::2],
    "broadcast": lambda t: t[:1].expand(4, 4),
    "4 bytes in": lambda t: torch.cat([t[0, :1], t.flatten()])[1:].view(4, 4),
    "16 bytes in": lambda t: torch.cat([t[:1], t])[1:],
    "conjugate bit": lambda t: torch.complex(t, t.flip(1)).conj(),
    "negative bit": lambda t: torch.complex(t, t).conj().imag,
    "negative bit, contiguous": torch._neg_view,
    "sparse": lambda t: t.to_sparse(),
    "bfloat16": lambda t: t.bfloat16(),
    "float16": lambda t: t.half(),
    "float8": lambda t: t.to(torch.float8_e4m3fn),
    "uint8": lambda t: (t.abs() * 30 + 1).byte(),
    "bool": lambda t: t >= t[:, :1],
    "three axes": lambda t: t.view(2, 2, 4),
    "one axis": lambda t: t[0],
    "no rows": lambda t: t[:0],
}


def sample(place, encoding="amplitude", qubits=2, batch=(4,), **options):
    return torch.from_numpy(oracle.sample(encoding, qubits, batch, **options)).to(place)


@each_place
@pytest.mark.parametrize("kind", AWKWARD)
def test_awkward_tensors(kind, place):
    tensor = AWKWARD[kind](sample(place))
    values = tensor.detach().to_dense().cpu().cdouble().numpy(force=True)
    assert oracle.error(qdp_jax.encode(tensor), oracle.amplitude(values)) < 5e-6


@each_place
@pytest.mark.parametrize("name", oracle.ENCODINGS)
def test_every_encoding(name, place):
    tensor = sample(place, name, 3)
    expected = oracle.state(name, tensor.cpu().numpy(), 3)
    assert oracle.error(qdp_jax.encode(tensor, 3, name), expected) < 5e-6


@each_place
def test_64_bit_tensors_with_x64_off(place):
    def tensor(values):
        return torch.from_numpy(np.array(values)).to(place)

    for size in (1e300, 1e-50):
        states = qdp_jax.encode(tensor([3 * size, 4 * size]))
        assert states.dtype == np.complex64
        assert oracle.error(states, np.array([0.6, 0.8])) < 5e-6
    states = qdp_jax.encode(tensor([1e8 + 1]), encoding="angle")
    assert oracle.error(states, oracle.angle([1e8 + 1])) < 5e-6
    with pytest.raises(ValueError, match=r"Row 1 .*got 4294967301"):
        qdp_jax.encode(tensor([5, 2**32 + 5]), 3, "basis")


@each_place
def test_input_is_not_copied(place):
    tensor = sample(place)
    array = tensors_in.as_array(tensor)
    address = array.ctypes.data if place == "cpu" else array.unsafe_buffer_pointer()
    assert address == tensor.data_ptr()


@each_place
def test_the_tensor_may_be_overwritten_on_return(place):
    tensor = sample(place, qubits=10, batch=(512,))
    expected = oracle.amplitude(tensor.cpu().numpy())
    qdp_jax.encode(tensor, invalid="nan")
    states = qdp_jax.encode(tensor, invalid="nan")
    tensor.fill_(1)
    assert oracle.error(states, expected) < 5e-6


@each_place
def test_upload_host_array_and_loader_take_tensors(place):
    tensor = sample(place, dtype=np.float64).requires_grad_()
    values = tensor.numpy(force=True).copy()
    (states,) = qdp_jax.Loader(tensor, batch_size=4)
    assert oracle.error(states, oracle.amplitude(values)) < 5e-6
    np.testing.assert_allclose(qdp_jax.HostArray(tensor).take(jnp.array([2])), values[2:3], 1e-6)
    for source in (tensor.detach().float(), tensor.detach()):
        uploaded = qdp_jax.upload(source)
        source.zero_()
        np.testing.assert_array_equal(uploaded, values.astype(np.float32), strict=True)


def test_a_tensor_without_values_is_refused():
    with pytest.raises(TypeError, match="meta tensor"):
        qdp_jax.encode(torch.empty(2, 2, device="meta"))


@each_place
@pytest.mark.parametrize("convert", [qdp_jax.to_torch, torch.from_dlpack])
def test_output_shares_memory(convert, place):
    x = oracle.sample("amplitude", 2, (4,))
    states = qdp_jax.encode(x, device=jax.devices(place)[0])
    tensor = convert(states)
    assert (tensor.data_ptr(), tensor.device.type) == (states.unsafe_buffer_pointer(), place)
    del states
    assert oracle.error(tensor.cpu().numpy(), oracle.amplitude(x)) < 5e-6


def test_to_torch_needs_the_whole_array_on_one_device():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "rows")
    x = np.arange(4, dtype=np.float32)
    assert qdp_jax.to_torch(jax.device_put(x, NamedSharding(mesh, P()))).tolist() == x.tolist()
    with pytest.raises(ValueError, match="addressable_shards"):
        qdp_jax.to_torch(jax.device_put(x, NamedSharding(mesh, P("rows"))))
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(qdp_jax.to_torch)(x)


def stall():
    """Keeps the current stream busy for about a fifth of a second."""
    torch.cuda._sleep(400_000_000)


@pytest.mark.gpu
@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.T, Producer], ids=["own", "T", "other"])
def test_a_tensor_still_being_filled_on_a_side_stream(view):
    values = sample("cuda")
    tensor, side = torch.ones_like(values), torch.cuda.Stream()
    with torch.cuda.stream(side):
        side.wait_stream(torch.cuda.default_stream())
        qdp_jax.encode(view(tensor))
        stall()
        tensor.copy_(values)
        assert not side.query()
        states = qdp_jax.encode(view(tensor))
    expected = np.from_dlpack(view(values.cpu()))
    assert oracle.error(states, oracle.amplitude(expected)) < 5e-6


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["transposed", "with gaps", "4 bytes in"])
def test_an_unknown_producer_with_an_awkward_layout(kind):
    tensor = AWKWARD[kind](sample("cuda"))
    with pytest.warns(RuntimeWarning, match="copied through the host"):
        states = qdp_jax.encode(Producer(tensor))
    assert oracle.error(states, oracle.amplitude(tensor.cpu().numpy())) < 5e-6


@pytest.mark.gpu
def test_a_pinned_tensor():
    tensor = sample("cpu").pin_memory()
    assert oracle.error(qdp_jax.encode(tensor), oracle.amplitude(tensor.numpy())) < 5e-6


@pytest.mark.gpu
@pytest.mark.parametrize("convert", [qdp_jax.to_torch, torch.from_dlpack])
def test_a_side_stream_waits_for_the_states(convert):
    def late(tensor):
        states = qdp_jax.amplitude(tensors_in.as_array(tensor))
        with torch.cuda.stream(consumer):
            return convert(states).clone(), states

    tensor, consumer = sample("cuda", seed=1), torch.cuda.Stream()
    late(sample("cuda", seed=2))
    torch.cuda.synchronize()
    stall()
    copy, _states = late(tensor)
    torch.cuda.synchronize()
    assert oracle.error(copy.cpu().numpy(), oracle.amplitude(tensor.cpu().numpy())) < 5e-6


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["to_torch", "qumat", "qumat, from a tensor"])
def test_memory_is_not_reused_while_pytorch_still_reads_it(way):
    from qdp_jax.compat.qumat import QdpEngine

    def tensor_of(x):
        if way == "qumat, from a tensor":
            # On a stream of its own, so that encoding does not wait for the stalled one.
            with torch.cuda.stream(producer):
                result = QdpEngine().encode(torch.from_numpy(x).cuda(), 10)
            return torch.from_dlpack(result)
        if way == "qumat":
            return torch.from_dlpack(QdpEngine().encode(x, 10))
        return qdp_jax.to_torch(qdp_jax.encode(x))

    producer = torch.cuda.Stream()
    batches = [oracle.sample("amplitude", 10, (64,), seed=seed) for seed in range(8)]
    with torch.cuda.stream(torch.cuda.Stream()):
        copies = [tensor_of(x)[1:].clone() for x in batches]
        del copies
        stall()
        copies = [tensor_of(x)[1:].clone() for x in batches]
    torch.cuda.synchronize()
    for x, copy in zip(batches, copies, strict=True):
        assert oracle.error(copy.cpu().numpy(), oracle.amplitude(x[1:])) < 5e-6


@pytest.mark.gpu
def test_dropped_tensors_give_their_memory_back():
    def in_use():
        return jax.devices()[0].memory_stats()["bytes_in_use"]

    x = jnp.ones((128, 16))
    before = in_use()
    for _ in range(100):
        qdp_jax.to_torch(qdp_jax.angle(x)).sum()
    torch.cuda.synchronize()
    assert qdp_jax.to_torch(qdp_jax.angle(x)).nbytes == 64 << 20
    assert in_use() - before <= 128 << 20


POOL = """
import jax, torch, qdp_jax{module}
qdp_jax.encode({data})
print(jax.devices()[0].memory_stats()["pool_bytes"])
"""


@pytest.mark.gpu
@pytest.mark.parametrize(("module", "data"), [(".torch", "[1, 2]"), ("", "torch.ones(2).cuda()")])
def test_jax_leaves_the_gpu_memory_to_pytorch(module, data):
    assert int(python("-c", POOL.format(module=module, data=data), cwd=ROOT)) < 1 << 30


def test_a_loan_ends_when_its_tensor_is_dropped():
    x, asked = oracle.sample("amplitude", 2, (4,)), []
    states = qdp_jax.encode(x, device=jax.devices("cpu")[0]).block_until_ready()
    address, stream = states.unsafe_buffer_pointer(), types.SimpleNamespace()
    stream.query = lambda: asked.append(True) or True
    tensor = torch.from_dlpack(tensors_out.capsule(states, (1, 0), stream))
    del states
    assert (tensor.data_ptr(), asked) == (address, [])
    assert oracle.error(tensor.numpy(), oracle.amplitude(x)) < 5e-6
    del tensor
    assert asked == [True]
