"""In the helper: what one device can do with one graph. It is asked only about what its level and opsets allow."""

import functools
from collections.abc import Callable, Container
from contextlib import AbstractContextManager

from nnsched import _model
from nnsched._children.adapter import AdaptedDriver
from nnsched._children.helper.remote_driver import RemoteDriver
from nnsched._errors import describe
from nnsched._graph import CONTROL_FLOW
from nnsched._planning.placement import Candidate
from nnsched._planning.setup import Inexact, Setup
from nnsched.driver import Hazard, Level, Preference

Consult = Callable[[str], AbstractContextManager[AdaptedDriver | RemoteDriver]]


class Support:
    def __init__(
        self,
        device: str,
        setup: Setup,
        model: _model.View,
        *,
        cutter: _model.Cutter,
        barred: Container[int],
        kept: Container[int],
        doubt: str | None,
        is_for_home: Callable[[int], bool],
        consult: Consult | None,
        faults: dict[str, str],
    ) -> None:
        """`barred` has the positions that the device has failed at, and `kept` those that it had before a fallback.

        With a `doubt`, every node is inexact for that reason. A driver that cannot answer is put in `faults`.
        A node `is_for_home` if the home engine can run it.
        With nobody to `consult`, the device is presumed to support all that its level allows.
        """
        self._model, self.cutter = model, cutter
        self._device, self._setup, self._description = device, setup, setup.devices[device].description
        self._barred, self._kept, self._doubt = barred, kept, doubt
        self._consult, self._faults, self._is_for_home = consult, faults, is_for_home
        self._is_candidate = setup.is_candidate(device)

    def candidate(self) -> Candidate:
        setup, able = self._setup, self._description.capabilities
        figure = "power" if setup.options.preference is Preference.LOW_POWER else "time"
        kinds = {**able.by_type, CONTROL_FLOW: able.control_flow}
        if setup.options.reduced_precision and able.reduced_precision and self._description.level >= Level.L2:
            kinds["float32"] = able.reduced_precision
        # On the CPU it takes evidence to displace the home engine, and a driver's word is none.
        homes = [facts.description.capabilities for name, facts in setup.devices.items() if setup.is_home(name)]
        defers = bool(homes) and self._description.type == "cpu" and not setup.is_home(self._device)
        least = getattr(homes[0], figure) if defers else 0.0
        return Candidate(
            self._device,
            max(least, getattr(able, figure)),
            support=lambda: self.flags,
            costs={kind: max(least, getattr(figures, figure)) for kind, figures in kinds.items() if figures},
            obstacle=self.obstacle,
            defers=defers,
            is_inexact=self.is_avoided,
            is_unwanted=self.is_unwanted,
        )

    @functools.cached_property
    def flags(self) -> list[bool]:
        """Whether the device may get each node."""
        positions = range(len(self._model.graph.nodes))
        allowed = set(self._answers)
        if self._setup.inexact is Inexact.AS_BEFORE:
            allowed = {position for position in allowed if position in self._kept or not self.difference(position)}
        return [position in allowed for position in positions]

    def difference(self, position: int) -> str | None:
        """What the device computes otherwise than the home engine, in a node that it supports."""
        return self._answers.get(position)

    def is_avoided(self, position: int) -> bool:
        """Whether the node should go elsewhere if it can, for being inexact here."""
        return self._setup.inexact is not Inexact.FREELY and bool(self.difference(position))

    def is_unwanted(self, position: int) -> bool:
        """Whether the home engine could run the node, and this device has not been allowed to compete for it."""
        return not self._is_candidate and position not in self._kept and self._is_for_home(position)

    def could_run(self, position: int) -> bool:
        """A node that it has failed at counts, since a new worker may well do better."""
        return position in self._answers or position in self._barred or self._device in self._faults

    def obstacle(self, position: int) -> str | None:
        """Why the device does not get a node, unless it simply does not support it."""
        unasked = self._reason_not_to_ask(position)
        if unasked:
            return unasked
        if self.is_unwanted(position):
            return f"{self._device} is not known to agree with the home engine"
        return f"{self._device} differs in {self.difference(position)}" if self.is_avoided(position) else None

    def lack(self, position: int) -> str | None:
        """Why the device cannot have a node, for whatever reason."""
        if self.flags[position] and not (self.is_unwanted(position) or self.is_avoided(position)):
            return None
        operation = self._model.graph.nodes[position].operation
        obstacle = self._faults.get(self._device) or self.obstacle(position)
        return f"it cannot run {operation}" + (f" ({obstacle})" if obstacle else "")

    def _reason_not_to_ask(self, position: int) -> str | None:
        device, level = self._device, self._description.level
        if position in self._barred or device in self._faults:
            return f"{device} failed"
        if level < Level.L5:
            need = self._model.highest_need(position)
            if need.level > level:
                return f"too new for {device} at level {level.name}: needs {need.level.name} for {need.feature}"
        for domain, newest in self._description.opsets.items():
            version = self.cutter.opsets_of(position).get(domain, 0)
            if version > newest:
                of_domain = f" of {domain}" if domain else ""
                return f"too new for {device} at opset {newest}{of_domain}: needs {version}"
        return None

    @functools.cached_property
    def _answers(self) -> dict[int, str | None]:
        """The positions that the device supports, each with what it computes otherwise there."""
        positions = range(len(self._model.graph.nodes))
        shown = [position for position in positions if not self._reason_not_to_ask(position)]
        if not shown:
            return {}
        if self._consult is None:
            return dict.fromkeys(shown)
        try:
            query = _model.Query(self._model, self.cutter, shown)
            with self._consult(self._device) as driver:
                accepts, differs = driver.assess(query)
            supported, differences = query.by_position(accepts), query.by_position(differs)
        except Exception as error:
            self._faults[self._device] = f"device {self._device!r} cannot say what it supports: {describe(error)}"
            return {}
        # Whoever allows reduced precision has accepted other rounding.
        accepted = (None, Hazard.ROUNDING) if self._setup.options.reduced_precision else (None,)
        return {
            position: next((each for each in differences[position] if each not in accepted), self._doubt_of(position))
            for position in shown
            if all(supported[position])
        }

    def _doubt_of(self, position: int) -> str | None:
        if position in self._model.notes and not self._setup.is_home(self._device):
            return "what breaks a rule of its format"
        return self._doubt
