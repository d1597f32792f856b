"""Holds back a fork while another thread imports. The child would inherit that module's lock, and wait for ever."""

import os
import threading

held_back = threading.RLock()
os.register_at_fork(before=held_back.acquire, after_in_parent=held_back.release, after_in_child=held_back.release)
