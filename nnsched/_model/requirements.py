"""What a whole model asks of a driver."""

from nnsched._graph import Validation
from nnsched._model import levels, stamp
from nnsched._model.model import OnnxModel
from nnsched._model.walk import nested
from nnsched._options import Level


def requirements(model: OnnxModel) -> Validation:
    causes: dict[tuple[int, str], str] = {}
    newest: dict[str, tuple[int, str]] = {}

    def note(need: levels.Need, where: object) -> None:
        text = f"{need.level.name} for {need.feature}: {where}{f', {need.detail}' * bool(need.detail)}"
        causes.setdefault((need.level, need.feature), text)

    for position, node in enumerate(model.graph.nodes):
        for need in levels.needs(model, position):
            note(need, node.operation)
        for proto in nested([] if node.implicit else model.protos[position]):
            version = stamp.lowest_version(proto, model.opsets[proto.domain], model.types)
            if version > newest.get(proto.domain, (-1, ""))[0]:
                inside = "" if proto.op_type == node.operation.type else f"{proto.op_type} in "
                newest[proto.domain] = version, f"{inside}{node.operation}"
    for info in model.inputs():  # one that nothing reads still has to be passed
        for need in levels.needs_of_value(info):
            note(need, "an input")

    reasons = [causes[key] for key in sorted(causes, key=lambda key: -key[0])]
    reasons += [f"opset {version} of {domain or 'ai.onnx'} for {why}" for domain, (version, why) in newest.items()]
    level = Level(max((level for level, _ in causes), default=levels.NOTHING.level))
    return Validation(level, {domain: version for domain, (version, _) in newest.items()}, tuple(reasons))
