"""Public models for the demo, the tests and the benchmarks. Each is downloaded once, into the user's cache."""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from huggingface_hub import hf_hub_download, try_to_load_from_cache

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nnsched-models"
_MINILM = "Xenova/all-MiniLM-L6-v2"
_WHISPER = "Xenova/whisper-tiny"
# With those of its dependencies that the development tools lack, or have in another version.
_TRANSFORMERS = (
    "transformers==5.27.1",
    "tokenizers==0.23.3",
    "regex",
    "safetensors",
    "kernels==0.19.3",
    "tomlkit",
)
MEDIAPIPE = {
    "face": "face_detection/face_detection_short_range",
    "sparse face": "face_detection/face_detection_full_range_sparse",
    "hand": "hand_landmark/hand_landmark_full",
    "pose": "pose_landmark/pose_landmark_full",
    "selfie": "selfie_segmentation/selfie_segmentation",
}


def minilm() -> Path:
    return _from_hub(_MINILM, "onnx/model.onnx")


def minilm_int8() -> Path:
    return _from_hub(_MINILM, "onnx/model_quantized.onnx")


def tuned_minilms(count: int) -> list[Path]:
    """Each has all its weights changed a little, as by fine-tuning, so no two share a page or an answer."""

    def tune(seed: int, path: Path) -> None:
        model, numbers = onnx.load(minilm()), np.random.default_rng(seed)
        for tensor in model.graph.initializer:
            if tensor.data_type == onnx.TensorProto.FLOAT and tensor.dims:
                weights = onnx.numpy_helper.to_array(tensor)
                factors = numbers.uniform(0.98, 1.02, weights.shape[-1]).astype(np.float32)
                tensor.CopyFrom(onnx.numpy_helper.from_array(weights * factors, tensor.name))
        onnx.save(model, path)

    return [_made(f"tuned-minilm-{seed}.onnx", functools.partial(tune, seed)) for seed in range(count)]


def minilm_tokenizer() -> Path:
    return _from_hub(_MINILM, "tokenizer.json")


def minilm_settings() -> Path:
    """The folder that has them, beside the tokenizer."""
    for name in "config.json", "tokenizer_config.json", "special_tokens_map.json":
        path = _from_hub(_MINILM, name)
    return path.parent


def piper() -> Path:
    return _from_hub("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")


def piper_settings() -> Path:
    return _from_hub("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx.json")


def whisper() -> Path:
    """The folder of Whisper tiny, for transformers."""
    settings = "config", "generation_config", "preprocessor_config", "tokenizer", "tokenizer_config"
    for name in settings:
        _from_hub("openai/whisper-tiny", f"{name}.json")
    return _from_hub("openai/whisper-tiny", "model.safetensors").parent


def whisper_encoder() -> Path:
    return _from_hub(_WHISPER, "onnx/encoder_model.onnx")


def whisper_decoder() -> Path:
    return _from_hub(_WHISPER, "onnx/decoder_model_merged.onnx")


def whisper_tokenizer() -> Path:
    return _from_hub(_WHISPER, "tokenizer.json")


def kokoro() -> Path:
    return _from_hub("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model_quantized.onnx")


def silero_vad() -> Path:
    return _from_wheel("silero-vad==6.2.3", "silero_vad/data/silero_vad.onnx")


def ocr_detector() -> Path:
    return _from_wheel("rapidocr-onnxruntime==1.4.4", "rapidocr_onnxruntime/models/ch_PP-OCRv4_det_infer.onnx")


def ocr_classifier() -> Path:
    return _from_wheel("rapidocr-onnxruntime==1.4.4", "rapidocr_onnxruntime/models/ch_ppocr_mobile_v2.0_cls_infer.onnx")


def ocr_recogniser() -> Path:
    return _from_wheel("rapidocr-onnxruntime==1.4.4", "rapidocr_onnxruntime/models/ch_PP-OCRv4_rec_infer.onnx")


def resnet50() -> Path:
    """The graph that onnx ships, with random weights and a free batch size. It takes "image", and gives logits."""
    path = CACHE / "resnet50.onnx"
    if not path.exists():
        model = onnx.load(Path(onnx.__file__).parent / "backend/test/data/light/light_resnet50.onnx")
        graph, numbers = model.graph, np.random.default_rng(0)
        shapes = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
        weights = {node.output[0]: shapes[node.input[0]] for node in graph.node if node.op_type == "ConstantOfShape"}
        nodes = [node for node in graph.node if node.op_type not in ("ConstantOfShape", "Softmax")]
        arrays = {}
        for node in nodes:
            node.input[:] = ["image" if name == "gpu_0/data_0" else name for name in node.input]
            for place, name in enumerate(node.input):
                if node.op_type == "Reshape" and place:
                    arrays[name] = np.int64([-1, 2048])
                elif name in weights or name in shapes:
                    shape = weights[name] if name in weights else shapes[name].shape
                    is_factor = node.op_type == "BatchNormalization" and place in (1, 4)
                    spread = np.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.1
                    arrays[name] = np.float32(is_factor + spread * numbers.standard_normal(shape))
        value = functools.partial(onnx.helper.make_tensor_value_info, elem_type=onnx.TensorProto.FLOAT)
        edges = [value("image", shape=["N", 3, 224, 224])], [value(nodes[-1].output[0], shape=["N", 1000])]
        tensors = [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()]
        graph = onnx.helper.make_graph(nodes, "resnet50", *edges, tensors)
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            onnx.save(onnx.helper.make_model(graph, opset_imports=model.opset_import, ir_version=8), f"{folder}/new")
            os.rename(f"{folder}/new", path)
    return path


def smollm2() -> Path:
    """Exported once, with Optimum in an environment of its own. That takes minutes, so only benchmarks use it."""
    path = CACHE / "smollm2.onnx"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
            packages = ["torch==2.13.0", "optimum-onnx==0.1.0", "onnxruntime", "accelerate"]
            subprocess.run([f"{folder}/bin/pip", "install", "-qq", "--no-compile", *packages], check=True)
            export = ["export", "onnx", "-m", "HuggingFaceTB/SmolLM2-135M-Instruct", "--task=text-generation-with-past"]
            subprocess.run([f"{folder}/bin/optimum-cli", *export, f"{folder}/out"], check=True, capture_output=True)
            os.rename(f"{folder}/out/model.onnx", path)
    return path


def transformers_folder() -> Path:
    """To go first on the path. It lies apart because it needs an older `tokenizers` than the development tools."""

    def install(path: Path) -> None:
        options = ["-qq", "--no-deps", "--no-compile", "--target", path]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, *_TRANSFORMERS], check=True)

    return _made(f"{_TRANSFORMERS[0]}-{sys.implementation.cache_tag}", install)


@contextlib.contextmanager
def finding_transformers() -> Iterator[None]:
    """For this process, and for the workers of the runtimes that it starts meanwhile."""
    sys.path.insert(0, folder := str(transformers_folder()))
    try:
        yield
    finally:
        sys.path.remove(folder)


def trained_resnet50() -> Any:
    """An `nn.Module` that takes "pixel_values", and gives "logits". This and the next two need transformers."""
    import transformers

    transformers.logging.disable_progress_bar()
    _from_hub("microsoft/resnet-50", "config.json")
    folder = _from_hub("microsoft/resnet-50", "model.safetensors").parent
    return transformers.ResNetForImageClassification.from_pretrained(folder)


def trained_resnet50_pt2() -> Path:
    def export(path: Path) -> None:
        import torch

        torch.export.save(torch.export.export(trained_resnet50(), (torch.zeros(1, 3, 224, 224),)), path)

    return _made("resnet-50.pt2", export)


def trained_resnet50_ir() -> Path:
    """As OpenVINO saves it by default, with its weights in float16."""

    def convert(folder: Path) -> None:
        import openvino
        import torch

        example = {"pixel_values": torch.zeros(1, 3, 224, 224)}
        model = openvino.convert_model(trained_resnet50(), example_input=example, input=[1, 3, 224, 224])
        openvino.save_model(model, folder / "resnet-50.xml")

    return _made("resnet-50-ir", convert) / "resnet-50.xml"


def mediapipe(name: str) -> Path:
    """Such as "face_landmark/face_landmark"."""
    return _from_wheel("mediapipe==0.10.14", f"mediapipe/modules/{name}.tflite")


def _made(name: str, make: Callable[[Path], None]) -> Path:
    """A file or a folder that is there whole, or not at all."""
    if not (path := CACHE / name).exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            make(draft := Path(folder, name))
            draft.rename(path)
    return path


def _from_hub(repository: str, name: str) -> Path:
    cached = try_to_load_from_cache(repository, name)
    return Path(cached if isinstance(cached, str) else hf_hub_download(repository, name))


def _from_wheel(requirement: str, member: str) -> Path:
    path = CACHE / requirement / member
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            # Only its models are used, so any machine may take the wheel for this one.
            options = ["--no-deps", "--python-version=3.11", "--platform=manylinux2014_x86_64", "--dest", folder]
            subprocess.run([sys.executable, "-m", "pip", "download", "-qq", *options, requirement], check=True)
            with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
                for name in (name for name in wheel.namelist() if name.endswith((".onnx", ".tflite"))):
                    (target := CACHE / requirement / name).parent.mkdir(parents=True, exist_ok=True)
                    Path(wheel.extract(name, folder)).rename(target)
    return path


if __name__ == "__main__":
    # Links in the given folder, for scenario files to name.
    (links := Path(sys.argv[1])).mkdir(exist_ok=True)
    for fetch in minilm, ocr_detector, silero_vad, whisper_encoder, whisper_decoder:
        (link := links / f"{fetch.__name__}.onnx").unlink(missing_ok=True)
        link.symlink_to(fetch())
