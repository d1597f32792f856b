"""A short-lived process that asks every installed driver for its devices."""

import contextlib

from nnsched._workers import messages
from nnsched._workers.channel import ChildEnd
from nnsched.driver import find_driver, installed_drivers


def serve(control: ChildEnd) -> None:
    for _ in control:
        devices = []
        for driver in installed_drivers():
            # An engine that is missing or broken has no devices. Asking for its driver by name gives the reason.
            with contextlib.suppress(Exception):
                for name, options in find_driver(driver).discover().items():
                    devices.append(messages.Configure(name, driver, dict(options)))
        control.send(messages.Discovered(devices))
