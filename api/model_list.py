"""The names that a request's `model` may have: the base model's, and each adapter's."""

from mmserve.engine.admin import Source
from mmserve.engine.frontend import Frontend

from .errors import ApiError
from .json_text import Json

_MAX_NAME_SHOWN = 128


class ModelList:
    def __init__(self, frontend: Frontend) -> None:
        self._admin, self._base = frontend.admin, frontend.model_name
        self._base_names = frontend.model_name, *frontend.model_aliases
        self._max_model_len = frontend.info.max_model_len

    def cards(self) -> list[Json]:
        """The base model is first, since many clients take the first."""
        adapters = (self._card(*item, self._base) for item in self._admin.adapters.items())
        bases = (self._card(name, self._admin.weights, None) for name in self._base_names)
        return [*bases, *adapters]

    def card(self, model: str) -> Json:
        cards = {card["id"]: card for card in self.cards()}
        if card := cards.get(model) or cards.get(self.adapter_for(model) or self._base):
            return card
        raise self._not_found(model)  # It was loaded a moment too late.

    def adapter_for(self, model: str | None) -> str:
        """The adapter's name, or an empty string for the base model."""
        if model is None or any(model.rstrip("/") == name.rstrip("/") for name in self._base_names):
            return ""
        for name in (model, model.rstrip("/")):
            if name in self._admin.adapters:
                return name
        raise self._not_found(model)

    def _card(self, name: str, source: Source, parent: str | None) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": source.loaded_at,
            "owned_by": "mmserve",
            "root": source.path,
            "parent": parent,
            "max_model_len": self._max_model_len,
            "weight_version": self._admin.weight_version,
        }

    def _not_found(self, model: str) -> ApiError:
        shown = model[:_MAX_NAME_SHOWN] + "..." * (len(model) > _MAX_NAME_SHOWN)
        others = ", and the adapters that /v1/models lists" if self._admin.adapters else ""
        message = f"The model `{shown}` does not exist. This server has `{self._base}`{others}."
        return ApiError(404, message, "model", "model_not_found")
