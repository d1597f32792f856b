"""What an engine other than the format's own is taken to compute otherwise."""

from collections.abc import Sequence

from nnsched import driver

# Other kernels sum in another order, and sort in their own way.
_OF_FLOATS = driver.Hazard.QUANTISED, driver.Hazard.TIES, driver.Hazard.ROUNDING
# A GPU gives some number for a division by zero, where the CPU refuses, and may take powers as floats.
_UNSAFE_ON_INTEGERS = "Div", "Mod", "Pow"


def first_of(kinds: Sequence[driver.Hazard], model: driver.Model) -> list[str | None]:
    """For each operation, the first of these that it has."""
    return [next((each for each in kinds if each in hazards), None) for hazards in model.hazards]


def of_other_kernels(model: driver.Model) -> list[str | None]:
    """For an engine whose integers have their full width, and whose indices are checked."""
    listed = zip(first_of(_OF_FLOATS, model), model.operations, model.hazards, strict=True)
    integers = driver.Hazard.INTEGERS
    return [
        found or (integers if operation.type in _UNSAFE_ON_INTEGERS and integers in hazards else None)
        for found, operation, hazards in listed
    ]
