from nnsched._graph import Graph, Node, Operation
from nnsched._planning import costs, proposals, tokens
from nnsched._planning.costs import TimedStep
from nnsched._planning.steps import StepOutline


def graph(*wires, outputs="y"):
    """Each wire is an output's letter, then the letters of its inputs."""
    nodes = tuple(Node(Operation(n, "", "Op", ""), tuple(wire[1:]), (wire[0],)) for n, wire in enumerate(wires))
    return Graph(nodes, ("x",), {name: name for name in outputs})


def test_branches_overlap_only_as_far_as_their_cores_allow():
    def diamond(left, right):
        return [TimedStep(3, (), left), TimedStep(2, (), right), TimedStep(1, (0, 1), {"cpu": 1})]

    assert costs.latency(diamond({"cpu": 1}, {"gpu": 1})) == 4
    assert costs.latency(diamond({"cpu": 0.5}, {"cpu": 0.5})) == 4
    assert costs.latency(diamond({"cpu": 1}, {"cpu": 1})) == 6


def test_a_pipeline_gains_only_on_devices_that_share_no_cores():
    assert costs.period([TimedStep(3, (), {"a": 1}), TimedStep(2, (0,), {"b": 1})]) == 3
    assert costs.period([TimedStep(3, (), {"a": 1}), TimedStep(2, (0,), {"a": 1})]) == 5


def test_noise_does_not_unseat_the_first_plan():
    assert [costs.choose(each) for each in ([0.0101, 0.01], [0.0002, 0.00015], [0.012, 0.01])] == [0, 0, 1]


def test_large_branches_go_to_different_devices():
    fork = graph("sx", "as", "ba", "cs", "dc", "ybd")
    assert "".join(proposals.branches(fork, [1, 5, 5, 4, 4, 1], {"p": 1, "q": 1}).values()) == "pppqqp"
    assert proposals.branches(fork, [1, 50, 50, 1, 1, 1], {"p": 1, "q": 1}) is None
    assert proposals.branches(graph("ax", "ba", "yb"), [1, 1, 1], {"p": 1, "q": 1}) is None
    assert set(proposals.branches(graph("yx", "zx", outputs="yz"), [1, 1], {"p": 1, "q": 1}).values()) == {"p", "q"}


def test_small_islands_are_handed_over():
    cuts = [StepOutline(device, (position,), (), (), "") for position, device in enumerate("fsfsf")]
    merged = proposals.without_islands(cuts, "f", "s", [1, 1, 10, 1, 87])
    assert ["".join(wishes.values()) for wishes in merged] == ["ssfsf", "ssssf"]


def test_identical_operations_of_two_branches_have_different_tokens():
    then, otherwise, again = (tokens.step_token(b"", "a", {}, body, [0]) for body in ("0/then", "0/else", "0/then"))
    assert then == again != otherwise
