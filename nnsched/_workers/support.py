"""In the helper: what one device supports of one graph. It is asked only about what its level and opsets allow."""

import functools
from collections.abc import Callable, Container
from contextlib import AbstractContextManager

from nnsched import _model, _planning
from nnsched._errors import describe
from nnsched._graph import CONTROL_FLOW
from nnsched._workers.adapter import AdaptedDriver
from nnsched.driver import Description, Level, Preference, PrepareOptions

Consult = Callable[[str], AbstractContextManager[AdaptedDriver]]


class Support:
    def __init__(
        self,
        device: str,
        description: Description,
        model: _model.View,
        cutter: _model.Cutter,
        barred: Container[int],
        consult: Consult,
        faults: dict[str, str],
    ) -> None:
        """`barred` has the positions that the device has failed at. A driver that cannot answer is put in `faults`."""
        self._model, self.cutter = model, cutter
        self._device, self._description, self._barred = device, description, barred
        self._consult, self._faults = consult, faults

    def candidate(self, options: PrepareOptions) -> _planning.Candidate:
        able, figure = self._description.capabilities, "power" if options.preference is Preference.LOW_POWER else "time"
        kinds = {**able.by_type, CONTROL_FLOW: able.control_flow}
        if options.reduced_precision and able.reduced_precision and self._description.level >= Level.L2:
            kinds["float32"] = able.reduced_precision
        costs = {kind: getattr(figures, figure) for kind, figures in kinds.items() if figures}
        return _planning.Candidate(self._device, getattr(able, figure), lambda: self.flags, costs, self.obstacle)

    def obstacle(self, position: int) -> str | None:
        """Why the device is not asked about a node."""
        device, level = self._device, self._description.level
        if position in self._barred or device in self._faults:
            return f"{device} failed"
        if level < Level.L5 and (need := self._model.highest_need(position)).level > level:
            return f"too new for {device} at level {level.name}: needs {need.level.name} for {need.feature}"
        for domain, newest in self._description.opsets.items():
            if (version := self.cutter.opsets_of(position).get(domain, 0)) > newest:
                return f"too new for {device} at opset {newest}{f' of {domain}' * bool(domain)}: needs {version}"
        return None

    @functools.cached_property
    def flags(self) -> list[bool]:
        positions = range(len(self._model.graph.nodes))
        shown, supported = [position for position in positions if not self.obstacle(position)], {}
        try:
            if shown:
                query = _model.Query(self._model, self.cutter, shown)
                with self._consult(self._device) as driver:
                    supported = dict(zip(shown, query.by_node(driver.supported_operations(query)), strict=True))
        except Exception as error:
            self._faults[self._device] = f"device {self._device!r} cannot say what it supports: {describe(error)}"
        return [supported.get(position, False) for position in positions]
