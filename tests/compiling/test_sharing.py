from nnsched._compiling.device_resources import budgets


def test_budgets_nest_and_the_quota_bounds_them_all():
    cores = {"all": frozenset(range(8)), "pair": frozenset({0, 1}), "next": frozenset({1, 2}), "gpu": None}
    found = budgets(cores, limit=6)
    assert {name: [each.size for each in its] for name, its in found.items()} == {
        "all": [6],
        "pair": [2, 3, 6],
        "next": [2, 3, 6],
        "gpu": [1],
    }
    assert found["pair"][1:] == found["next"][1:]
    assert found["pair"][2] is found["all"][0]
