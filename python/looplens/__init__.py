"""Run folders as NumPy arrays and tables, and a client for the looplens engine."""

from .engine import Engine, Reply, Steer
from .run import Run, Vector
from .server import LooplensError, Refusal, Server

__all__ = ["Engine", "LooplensError", "Refusal", "Reply", "Run", "Server", "Steer", "Vector"]
