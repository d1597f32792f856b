"""ONNX Runtime's session interface, on a runtime.

`hooks` lets the engine make each session as usual. `adopting` then puts a `HostedSession` in the place of its native
object. That one's `Runner` compiles the model verbatim, as one step with the session's own options, and loads a *plain*
session again for any run that a worker cannot do. `mirrors` convert the program's arguments and fill its bound memory.

tests/ort/test_differential.py walks all the engine's public methods and options, and fails for one that it does not
know.
"""
