"""The engine and its grammar cache, in a process of their own.

Writing a stream's chunk costs about as much as generating its token, and under one GIL the step
thread would wait for each. `client.py` is the gateway's end, and `host.py` is the engine's.
"""
