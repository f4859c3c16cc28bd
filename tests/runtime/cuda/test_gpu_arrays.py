"""torch, CuPy and PyCUDA arrays; streams and graphs."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import ROOT, assert_same_bits, matrix

import qgen
from qgen.codegen.cases import expert_ids, gaussian_tokens
from qgen.runtime.cuda.device import CudaDevice
from qgen.runtime.cuda.driver import cuda

pytestmark = pytest.mark.gpu
each_kernel = pytest.mark.parametrize("tokens", [1, 2, 4, 8, 16, 40])


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture(scope="module")
def square():
    return matrix("Q4_0", 4096, 4096, "cuda")[0]


def chain(x, weights):
    for _ in range(12):
        x = qgen.matmul(x, weights)
    return x


@each_kernel
def test_results_are_of_the_inputs_kind(torch, cupy, square, tokens):
    x = gaussian_tokens(tokens, 4096)
    for dtype in (np.float32, np.float16):
        expected = qgen.matmul(x.astype(dtype), square)
        assert_same_bits(qgen.matmul(torch.tensor(x.astype(dtype)).cuda(), square).cpu().numpy(), expected)
        assert_same_bits(qgen.matmul(cupy.asarray(x, dtype), square).get(), expected)
    halved = torch.tensor(x).cuda().bfloat16()
    assert torch.equal(qgen.matmul(halved, square), qgen.matmul(halved.float(), square).bfloat16())


@pytest.mark.parametrize("tokens", [1, 6, 40])
def test_transposed_sliced_and_unaligned_inputs(torch, square, tokens):
    big = torch.randn(4200, 8200, device="cuda", dtype=torch.float16)
    views = [big[:4096, :tokens].T, big[:tokens, :8192:2], big[:tokens, 1:4097], big[: 3 * tokens : 3, 8:4104]]
    views += [big[0, :4096].expand(tokens, -1), big[: 4 * tokens, :4096].view(tokens, 4, -1)[:, 1:3]]
    for x in views:
        bias = big[:4096, 5]
        expected = qgen.matmul(x.contiguous().clone(), square, bias=bias.contiguous())
        assert torch.equal(qgen.matmul(x, square, bias=bias), expected)


@each_kernel
def test_a_chain_on_a_side_stream_and_in_a_torch_graph(torch, square, tokens):
    first, second = (gaussian_tokens(tokens, 4096, seed) for seed in (0, 1))
    x, side, graph = torch.tensor(first).cuda(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10_000_000)  # a product on any other stream would run ahead of its input
        y = chain(x + 0, square).cpu()
    assert_same_bits(y.numpy(), chain(first, square))
    with torch.cuda.graph(graph):
        y = chain(x, square)
    for values in (second, first, second):
        x.copy_(torch.tensor(values))
        graph.replay()
        assert_same_bits(y.cpu().numpy(), chain(values, square))


@each_kernel
def test_a_chain_in_a_cupy_graph(cupy, square, tokens):
    values, stream = gaussian_tokens(tokens, 4096), cupy.cuda.Stream(non_blocking=True)
    with stream:
        x = cupy.asarray(values)
        chain(x, square)  # fills CuPy's pool, which cannot grow during a capture
        stream.begin_capture()
        y = chain(x, square)
        graph = stream.end_capture()
        for _ in range(3):
            graph.launch()
        assert_same_bits(y.get(), chain(values, square))


def test_a_kernel_can_be_compiled_during_a_capture(torch):
    weights, x, graph = matrix("Q5_1", 100, 320, "cuda")[0], torch.randn(40, 320).cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = qgen.matmul(x, weights)
    graph.replay()
    assert torch.equal(y, qgen.matmul(x, weights))


@pytest.mark.parametrize("tokens", [1, 16, 200])
def test_a_graph_of_experts_follows_new_ids(torch, tokens):
    weights, _ = matrix("Q4_0", 96, 512, "cuda", experts=8)
    x, ids = gaussian_tokens(tokens, 512)[:, None], expert_ids(tokens, 2, 8)
    device_x, wide, graph = torch.tensor(x).cuda(), torch.zeros(tokens, 5).long().cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = qgen.matmul_experts(device_x, weights, wide[:, :2])
    expected = qgen.matmul_experts(x, weights, ids)
    ids[0, 1], expected[0, 1] = 8, np.nan
    wide[:, :2] = torch.tensor(ids)
    graph.replay()
    np.testing.assert_array_equal(y.cpu().numpy(), expected)


def test_embedding_on_device_arrays(torch, cupy):
    weights, values = matrix("Q6_K", 45, 512, "cuda")
    ids = expert_ids(3, 4, 45)
    rows = qgen.embedding(torch.tensor(ids).cuda().T, weights, dtype=torch.bfloat16)
    assert torch.equal(rows.cpu(), torch.tensor(values[ids.T]).float().bfloat16())
    np.testing.assert_array_equal(qgen.embedding(cupy.asarray(ids, np.int32), weights).get(), values[ids])


@pytest.mark.parametrize("tokens", [8, 40])
def test_streams_and_threads_share_no_scratch(torch, cupy, square, tokens):
    def work(seed):
        x = gaussian_tokens(tokens, 4096, seed)
        with torch.cuda.stream(torch.cuda.Stream()) if seed % 2 else cupy.cuda.Stream(non_blocking=True):
            on_device = torch.tensor(x).cuda() if seed % 2 else cupy.asarray(x)
            results = [chain(on_device, square) for _ in range(10)]
            return x, [y.cpu().numpy() if seed % 2 else y.get() for y in results]

    with ThreadPoolExecutor(4) as pool:
        for x, results in list(pool.map(work, range(4))):
            assert {y.tobytes() for y in results} == {chain(x, square).tobytes()}


def test_a_graphs_scratch_is_freed_after_the_graph(square):
    device = square.device
    with device:
        for _ in range(20):
            device.recorded(lambda stream: device.take_scratch(1 << 20, stream))
            device.synchronize()
    assert len(device._scratch._in_graphs) < 10


@pytest.mark.parametrize("tokens", [1, 40])
def test_inputs_that_torch_negates_lazily(torch, square, tokens):
    x, bias = (torch.randn(*size, 4096, dtype=torch.complex64).cuda().conj().imag for size in ([tokens], []))
    assert x.is_neg()
    assert torch.equal(qgen.matmul(x, square, bias=bias), qgen.matmul(x + 0, square, bias=bias + 0))


@pytest.mark.parametrize("tokens", [1, 6, 40])
def test_out_may_be_a_slice_or_any_of_the_inputs(torch, square, tokens):
    x, wide = torch.randn(tokens, 4096).cuda(), torch.zeros(tokens, 4200).cuda()
    expected = qgen.matmul(x, square) + x
    for first in (8, 3):
        qgen.matmul(x, square, residual=x, out=wide.zero_()[:, first : first + 4096])
        assert torch.equal(wide, torch.nn.functional.pad(expected, (first, 104 - first)))
    wide[:, :4096] = x
    assert torch.equal(qgen.matmul(x, square, residual=wide[:, :4096], out=wide[:, 4:4100]), expected)
    assert torch.equal(qgen.matmul(x, square, residual=x, out=x), expected)
    with pytest.raises(qgen.Error, match="each token of out must be contiguous"):
        qgen.matmul(x, square, out=torch.zeros(tokens, 4096, 2).cuda()[..., 0])


@pytest.mark.parametrize("seems_current", [True, False])
def test_torchs_scratch_is_asked_of_the_weights_gpu(seems_current, torch, monkeypatch):
    """The last GPU is not the current one, wherever there are several."""
    last = torch.cuda.device_count() - 1
    weights, _ = matrix("Q4_0", 16, 4096, f"cuda:{last}")
    x = torch.ones(512, 4096, device=last)
    before = torch.cuda.memory_allocated(last)
    torch.cuda.reset_peak_memory_stats(last)
    with monkeypatch.context() as patch:
        if not seems_current:
            patch.setattr(torch._C, "_cuda_getDevice", lambda: last + 1)
        qgen.matmul(x, weights)
    assert torch.cuda.max_memory_allocated(last) - before > x.numel()
    assert torch.cuda.memory_allocated(last) == before


def test_a_gpu_without_memory_pools(cupy, square, monkeypatch):
    attribute = CudaDevice.attribute
    monkeypatch.setattr(CudaDevice, "attribute", lambda self, name: "POOLS" not in name and attribute(self, name))
    monkeypatch.setattr(cuda, "cuMemPoolCreate", lambda _: (cuda.CUresult.CUDA_ERROR_NOT_SUPPORTED, None))
    weights = qgen.Weights(square.format, square.packed(), CudaDevice(square.device.context, None))
    streams, results = [cupy.cuda.Stream(non_blocking=True) for _ in range(3)], []
    for seed, tokens in enumerate((8, 8, 40, 300, 300, 8)):
        with streams[seed % 3]:
            x = gaussian_tokens(tokens, 4096, seed)
            results.append((x, chain(cupy.asarray(x), weights)))
    cupy.cuda.Device().synchronize()
    for x, y in results:
        assert_same_bits(y.get(), chain(x, square))


def test_misplaced_arrays_are_refused(torch, square):
    with pytest.raises(qgen.Error, match="on cpu, but the weights are on cuda:0"):
        qgen.matmul(torch.zeros(4096), square)
    with pytest.raises(qgen.Error, match="bias must be one too"):
        qgen.matmul(torch.zeros(4096).cuda(), square, bias=np.zeros(4096, np.float32))
    with pytest.raises(qgen.Error, match="does not record gradients"):
        qgen.matmul(torch.zeros(4096).cuda().requires_grad_(), square)


PYCUDA_PROGRAM = """
import pycuda.{start}, pycuda.driver, pycuda.gpuarray, qgen, support
from qgen.codegen.cases import gaussian_tokens
weights, stream = support.matrix("Q4_0", 100, 512, "cuda")[0], pycuda.driver.Stream()
for tokens in (1, 8, 40):
    x = gaussian_tokens(tokens, 512)
    on_device = pycuda.gpuarray.to_gpu(x)
    for y in (qgen.matmul(on_device, weights), qgen.matmul(on_device, weights, stream=stream)):
        stream.synchronize()
        support.assert_same_bits(y.get(), qgen.matmul(x, weights))
print(type(y).__name__)
"""


@pytest.mark.parametrize("start", ["autoinit", "autoprimaryctx"])
def test_pycuda_arrays_in_pycudas_context(start):
    pytest.importorskip("pycuda.driver")
    command = [sys.executable, "-c", PYCUDA_PROGRAM.format(start=start)]
    done = subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "GPUArray\n"), done.stderr
