"""Notices gevent, eventlet and their like. A runtime's own thread cannot work with what they put in place."""

import _thread
import select
import socket
import types

GREEN = "the program has patched Python's threads or sockets, as gevent does"


def has_green_threads() -> bool:
    is_builtin = (isinstance(each, types.BuiltinFunctionType) for each in (_thread.start_new_thread, select.select))
    return not all(is_builtin) or socket.socket.__module__.startswith(("gevent", "eventlet"))
