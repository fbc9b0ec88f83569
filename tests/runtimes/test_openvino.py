import os
import subprocess
import sys

import numpy as np
import openvino
import torch

from netslim.runtimes import copy_export, export, open_file, quantize


def types_of_weights(path):
    constants = [
        n for n in openvino.Core().read_model(path).get_ordered_ops() if n.get_type_name() == "Constant"
    ]
    return [n.get_data().dtype.name for n in constants if sum(size > 1 for size in n.get_data().shape) > 1]


def test_float_and_int8_files_run_in_the_plain_runtime(residual, images, tmp_path, error):
    plain = export(residual, images[:1], tmp_path / "float.xml", input_names=["rgb"], output_names=["scores"])
    compiled = openvino.compile_model(plain, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    x = torch.randn(3, 3, 9, 14)
    np.testing.assert_allclose(compiled({"rgb": x.numpy()})["scores"], residual(x).detach(), atol=1e-5)

    path = copy_export(quantize(plain, tmp_path / "int8.xml", images), tmp_path / "copy" / "best.xml")
    assert set(types_of_weights(path)) == {"int8"}
    assert error(open_file(path)(image=images), residual(images)) < 0.03
    assert open_file(path).size == path.stat().st_size + path.with_suffix(".bin").stat().st_size
    mixed = quantize(plain, tmp_path / "mixed.xml", images, keep_float=["conv2"])
    assert types_of_weights(mixed).count("float32") == 1


def test_int8_gives_the_same_outputs_without_vnni(tmp_path, error):
    """Large weights on large activations are what overflows 16-bit sums."""
    model = torch.nn.Sequential(torch.nn.Conv2d(32, 16, 3))
    torch.nn.init.uniform_(model[0].weight, 0.9, 1)
    x = torch.rand(8, 32, 6, 6).sqrt()
    path = export(model, x, tmp_path / "m.xml", int8=x)
    np.save(tmp_path / "x.npy", x)
    script = (
        "import numpy, openvino;"
        "model = openvino.compile_model('m.xml', 'CPU', {'INFERENCE_PRECISION_HINT': 'f32'});"
        "numpy.save('y.npy', model(numpy.load('x.npy'))[0])"
    )
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    without = torch.from_numpy(np.load(tmp_path / "y.npy"))
    assert error(without, open_file(path)(x)) < 1e-3 and error(without, model(x)) < 0.05


def test_a_transformer_keeps_a_free_length_in_int8(attending, sentences, tmp_path, error):
    path = export(attending, sentences(1, 6), tmp_path / "m.xml", int8=sentences(32, 8))
    batch = sentences(5, 12)
    assert error(open_file(path)(**batch)["logits"], attending(**batch)["logits"]) < 0.1
    assert "int8" in types_of_weights(path)


def test_a_file_from_openvinos_own_tools_opens(tmp_path):
    x = openvino.opset13.parameter([-1, 3], np.float32)
    openvino.save_model(openvino.Model([openvino.opset13.relu(x)], [x]), tmp_path / "m.xml")
    values = torch.randn(4, 3)
    torch.testing.assert_close(open_file(tmp_path / "m.xml")(values), values.relu())
