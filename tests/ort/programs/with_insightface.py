import contextlib
import json
import pickle
import sys

import insightface

with contextlib.redirect_stdout(sys.stderr):
    model = insightface.model_zoo.get_model(sys.argv[1])  # it takes any square classifier for a face recogniser
    model.prepare(ctx_id=-1)
    picture = insightface.data.get_image("t1")
    features = [each.get_feat(picture).tolist() for each in (model, pickle.loads(pickle.dumps(model)))]
print(json.dumps(features), flush=True)
sys.stdin.read()
