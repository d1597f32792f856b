import json
import sys
from pathlib import Path

from optimum.onnxruntime import ORTModelForFeatureExtraction
from transformers import AutoTokenizer

folder = Path(sys.argv[2]).parent
tokens = AutoTokenizer.from_pretrained(folder)(["a camera", "a voice next door"], padding=True, return_tensors="pt")
models = [
    ORTModelForFeatureExtraction.from_pretrained(folder, subfolder="onnx", file_name="model.onnx", use_io_binding=binds)
    for binds in (False, True)
]
print(json.dumps([model(**tokens).last_hidden_state.tolist() for model in models]), flush=True)
sys.stdin.read()
