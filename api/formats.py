from .json_text import Json

__all__ = ["Json"]
