import multiprocessing
import runpy
import shutil
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SLOW = ["torch._dynamo", "torch._export.serde.serialize", "onnxruntime.quantization", "openvino", "h5py"]

# Before any test runs: from Python 3.14 a DataLoader's workers start the same server.
multiprocessing.set_forkserver_preload(["netslim.cli.commands", *SLOW])


@pytest.fixture
def formats(tmp_path):
    """A copy of the stored samples."""
    return shutil.copytree(HERE / "formats", tmp_path / "formats")


@pytest.fixture(scope="session")
def start():
    """Starts a function of jobs.py in a process of its own, forked from one that has done the imports."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        pytest.skip("needs POSIX processes")
    context = multiprocessing.get_context("forkserver")

    def started(job, *arguments):
        scope = {"JOB": job, "ARGUMENTS": arguments}
        process = context.Process(target=runpy.run_path, args=(str(HERE / "jobs.py"), scope, "job"))
        process.start()
        return process

    started("succeeds", HERE, "load lenet5").join()  # the first waits for the imports
    return started


@pytest.fixture(scope="session")
def finish():
    def exit_code(process):
        process.join(300)
        process.kill()
        return process.exitcode

    return exit_code
