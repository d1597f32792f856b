import random

import pytest

from nnsched import UnsupportedError
from nnsched._graph import Graph, Node, Operation
from nnsched._planning.placement import Candidate, place
from nnsched._planning.steps import form_steps

ROLES = {"q": "quantise", "d": "dequantise", "r": "reshape", "n": "random"}


def graph(text, outputs):
    """`a:x b:a,x` is a node a that reads x, and a node b that reads both. A name's first letter may give its role."""
    nodes = []
    for index, word in enumerate(text.split()):
        name, _, inputs = word.partition(":")
        reads = tuple(filter(None, inputs.split(",")))
        nodes.append(Node(Operation(index, name, name, ""), reads, (name,), ROLES.get(name[0], "compute")))
    return Graph(tuple(nodes), ("x",), {name: name for name in outputs.split()})


def device(name, model, cost=1.0, only=None):
    return Candidate(name, cost, lambda: [only is None or node.outputs[0] in only.split() for node in model.nodes])


def plan(model, candidates=None, **pins):
    """Each keyword pins nodes to the device of that name."""
    candidates = candidates or [device("A", model), device("B", model), device("C", model)]
    names = [node.outputs[0] for node in model.nodes]
    pinned = {names.index(name): where for where, listed in pins.items() for name in listed.split()}
    steps = form_steps(model, place(model, candidates, pinned))
    return sorted(f"{step.device}: {' '.join(names[position] for position in step.positions)}" for step in steps)


def test_one_device_gives_one_step():
    assert plan(graph("a:x b:x c:a,b e:x", "c e")) == ["A: a b c e"]


def test_runs_of_a_chain_merge():
    assert plan(graph("a:x b:a c:b e:c f:e", "f"), B="c e") == ["A: a b", "A: f", "B: c e"]


def test_a_branch_neither_delays_nor_waits_for_the_other_device():
    model = graph("s:x left:s other:s join:left,other", "join")
    assert plan(model, B="other") == ["A: join", "A: left", "A: s", "B: other"]


def test_values_that_one_step_awaits_share_a_step():
    assert plan(graph("m:x a:x b:a c:b,m", "c"), B="c") == ["A: m a b", "B: c"]


def test_reshaping_is_not_worth_a_step_of_its_own():
    assert plan(graph("s:x r:s b:s join:r,b", "join"), B="b") == ["A: r join", "A: s", "B: b"]


def test_the_best_declared_device_gets_what_it_supports():
    model = graph("a:x b:a c:b", "c")
    assert plan(model, [device("cpu", model), device("npu", model, 0.5, "a b")]) == ["cpu: c", "npu: a b"]


def test_among_equals_no_cut_beats_a_cut():
    model = graph("a:x b:a", "b")
    assert plan(model, [device("A", model, only="a"), device("B", model)]) == ["B: a b"]


def test_a_device_that_cannot_matter_is_not_asked():
    model = graph("a:x", "a")
    assert plan(model, [device("A", model), Candidate("B", 1.0, lambda: pytest.fail("asked"))]) == ["A: a"]


def test_a_quantised_group_goes_whole_to_a_device_that_has_all_of_it():
    model = graph("d:x conv:d q:conv", "q")
    assert plan(model, [device("npu", model, 0.5, "conv"), device("cpu", model)]) == ["cpu: d conv q"]


def test_a_quantised_group_follows_its_pinned_operation():
    model = graph("q0:x d0:q0 a:d0 q1:a d1:q1 b:d1,d0 q2:b", "q2")
    assert plan(model, B="b") == ["A: q0 d0 a q1", "B: d0 d1 b q2"]


def test_placement_or_support_may_cut_a_quantised_group():
    model = graph("d:x conv:d q:conv", "q")
    assert plan(model, A="d q", B="conv") == ["A: d", "A: q", "B: conv"]
    assert plan(model, [device("A", model, only="d q"), device("B", model, only="conv")]) == ["A: d", "A: q", "B: conv"]


def test_constants_are_computed_beside_each_reader_but_random_values_once():
    assert plan(graph("w: a:x,w b:a,w", "b"), B="b") == ["A: w a", "B: w b"]
    assert plan(graph("n: a:x,n b:a,n", "b"), B="b") == ["A: n a", "B: b"]


def test_the_first_unsupported_operation_is_named():
    model = graph("a:x b:a c:b", "c")
    with pytest.raises(UnsupportedError, match=r"no device runs b \(operation 1, 'b'\); tried A"):
        plan(model, [device("A", model, only="a")])
    with pytest.raises(UnsupportedError, match="placement puts b .* on A"):
        plan(model, [device("A", model, only="a"), device("B", model)], A="b")


@pytest.mark.parametrize("seed", range(300))
def test_random_plans_compute_every_value_before_it_is_read(seed):
    pick, names, words = random.Random(seed), ["x"], []
    for index in range(pick.randint(1, 40)):
        name = f"{pick.choice('aaaaqdrn')}{index}"
        sources = [source for source in names[-8:] if not name[0] == source[0] == "q"] or ["x"]
        words.append(f"{name}:{','.join(set(pick.choices(sources, k=pick.choice([0, 1, 1, 1, 2, 3]))))}")
        names.append(name)
    read = {source for word in words for source in word.partition(":")[2].split(",")}
    model = graph(" ".join(words), " ".join(name for name in names[1:] if name not in read or pick.random() < 0.1))
    supported = {name: [pick.random() < 0.6 for _ in words] for name in "AB"} | {"C": [True] * len(words)}
    candidates = [Candidate(name, pick.choice([0.5, 1]), flags.copy) for name, flags in supported.items()]
    pins = {position: where for position in range(len(words)) if supported[where := pick.choice("ABC")][position]}
    pins = {position: where for position, where in pins.items() if pick.random() < seed % 3 / 2}

    available, runs = {"x"}, []
    for step in form_steps(model, place(model, candidates, pins)):
        assert available >= set(step.inputs)
        inside = set(step.inputs)
        for position in step.positions:
            assert inside >= set(model.nodes[position].inputs)
            assert supported[step.device][position]
            assert pins.get(position, step.device) == step.device
            inside.update(model.nodes[position].outputs)
        assert step.outputs
        assert inside >= set(step.outputs)
        assert available.isdisjoint(step.outputs)
        available.update(step.outputs)
        runs += step.positions
    assert available >= set(model.outputs)
    assert all(runs.count(position) == 1 for position, node in enumerate(model.nodes) if node.role == "random")
