"""The custom-operator library in its hosts: sessions, threads, C++, and the example."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import lowcast
import lowcast.onnx
from onnx_models import info, model_of, on_stock, one_node, quiet_options, run, untyped
from support import assert_same_bits, normal, output_of

ROOT = Path(__file__).parents[3]
TOOLS = Path(sys.executable).parent
X = normal((512, 1024))


def output(*command):
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def configure(folder, text, *options):
    header = "cmake_minimum_required(VERSION 3.25)\nproject(test CXX)\n"
    (folder / "CMakeLists.txt").write_text(header + text)
    ninja = ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={TOOLS / 'ninja'}"]
    output(TOOLS / "cmake", f"-S{folder}", f"-B{folder / 'build'}", *ninja, *options)
    return folder / "build"


def test_the_stock_runtime_refuses_these_nodes():
    with pytest.raises(Exception, match="NPUDynamicQuant"):
        on_stock(*one_node("NPUDynamicQuant", [X]))


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_options_may_be_shared_and_a_session_run_from_many_threads(threads):
    model, feeds = one_node("NPUDynamicQuantV2", [X], quant_mode="pertensor")
    options = quiet_options(threads)
    sessions = [lowcast.onnx.session(model, options) for _ in range(2)]
    del options
    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(lambda session: run(session, feeds), sessions * 4):
            assert_same_bits(results, lowcast.dynamic_quant(X, mode="pertensor", symmetric=False))


def test_flushing_denormals_changes_nothing():
    # In a process of its own, since this setting stays on the thread that makes the session.
    source = f"""
        import sys
        sys.path.insert(0, {str(Path(__file__).parents[1] / "common")!r})
        import numpy as np, lowcast.onnx
        from onnx_models import one_node, quiet_options
        model, feeds = one_node("NPUDynamicQuant", [np.float32([[0, 1e-37, -1e-37]] * 2**18)])
        options = quiet_options()
        options.add_session_config_entry("session.set_denormal_as_zero", "1")
        print(np.unique(lowcast.onnx.session(model, options).run(None, feeds)[0], axis=0).tolist())
    """
    assert output_of(source) == "[[0, 127, -127]]"


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_the_library_starts_no_threads_of_its_own():
    source = f"""
        import os, sys
        sys.path.insert(0, {str(Path(__file__).parents[1] / "common")!r})
        import numpy as np, lowcast, lowcast.onnx
        from onnx_models import one_node, quiet_options
        x = np.ones((2048, 2048), np.float32)
        model, feeds = one_node("NPUDynamicQuant", [x])
        session = lowcast.onnx.session(model, quiet_options())
        before = len(os.listdir("/proc/self/task"))
        for work in (lambda: session.run(None, feeds), lambda: lowcast.dynamic_quant(x)):
            work()
            print(len(os.listdir("/proc/self/task")) > before)
    """
    assert output_of(source, LOWCAST_NUM_THREADS="4").split() == ["False", "True"]


def test_the_runtime_learns_types_and_shapes():
    model, _ = one_node("NPUDynamicQuantV2", [X], dst_type=3, quant_mode="perchannel")
    model.graph.input[0].CopyFrom(info("in0", X, ["batch", "tokens", 64]))
    outputs = lowcast.onnx.session(model).get_outputs()
    assert [(each.type, each.shape) for each in outputs] == [
        ("tensor(int32)", ["batch", "tokens", 8]),
        ("tensor(float)", ["batch", 64]),
        ("tensor(float)", ["batch", 64]),
    ]


@pytest.mark.large
def test_over_2_to_the_31_elements():
    x = np.zeros((524289, 4096), np.float16)
    x[-1] = 1
    model, feeds = one_node("NPUDynamicQuant", [x])
    codes, _ = lowcast.onnx.session(model).run(None, feeds)
    assert (codes[-1] == 127).all()
    assert not codes[:-1].any()


def test_from_cpp_with_no_python(tmp_path):
    runtime = next(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*"), None)
    if runtime is None:
        pytest.skip("this onnxruntime wheel has no C library")
    (tmp_path / "libonnxruntime.so.1").symlink_to(runtime)
    build = configure(
        tmp_path,
        f"""
        include("{ROOT}/cmake/OnnxRuntime.cmake")
        add_executable(run_model "{ROOT}/examples/onnx/run_model.cc")
        target_compile_options(run_model PRIVATE -Wall -Wextra -Werror)
        target_include_directories(run_model SYSTEM PRIVATE "${{LOWCAST_ONNXRUNTIME_INCLUDE_DIR}}")
        target_link_libraries(run_model "{tmp_path}/libonnxruntime.so.1")
        """,
    )
    output(TOOLS / "cmake", "--build", build)

    def command(**attributes):
        node = helper.make_node(
            "NPUDynamicQuant", ["x"], ["y", "s"], "it", domain="npu", **attributes
        )
        onnx.save(model_of([node], [info("x", X[:2, :4])], untyped("y")), tmp_path / "model.onnx")
        return build / "run_model", lowcast.onnx.library_path(), tmp_path / "model.onnx"

    assert output(*command()).split() == ["0", "0", "0", "0", "32", "-95", "16", "127"]
    failed = subprocess.run(command(dst_type=7), capture_output=True, text=True, check=False)
    assert failed.returncode == 1
    assert "NPUDynamicQuant node 'it': the attribute dst_type" in failed.stderr


def test_without_the_headers_the_build_goes_on_and_leaves_the_reason(tmp_path, monkeypatch):
    (tmp_path / "cmake").symlink_to(ROOT / "cmake")
    build = configure(
        tmp_path,
        f'add_subdirectory("{ROOT}/adapters/onnx" onnx)',
        "-DLOWCAST_FETCH_ONNXRUNTIME=OFF",
        f"-DCMAKE_FIND_ROOT_PATH={tmp_path}",
        "-DCMAKE_FIND_ROOT_PATH_MODE_INCLUDE=ONLY",
    )
    output(TOOLS / "cmake", "--install", build, "--prefix", tmp_path)
    monkeypatch.setattr(lowcast, "cmake_prefix_path", lambda: str(tmp_path))
    with pytest.raises(FileNotFoundError, match=r"without its ONNX Runtime library: .*C headers"):
        lowcast.onnx.library_path()


def test_minilm_keeps_its_embeddings():
    printed = output(sys.executable, ROOT / "examples" / "onnx" / "minilm.py")
    assert "Rewrote 36 MatMuls." in printed
    cosines = [float(text) for text in re.findall(r"float model is (\S+)", printed)]
    assert len(cosines) == 2
    assert 0.98 <= min(cosines) <= max(cosines) < 1
