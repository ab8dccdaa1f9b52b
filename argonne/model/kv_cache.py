"""What a model keeps from token to token while it generates."""

from torch import Tensor


class KVCache:
    """The keys and values of the tokens seen so far, so that generating a token costs one token's work."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0  # the caller advances it once the new tokens have passed through every layer
        self.states: dict[object, Tensor] = {}  # whatever else a layer keeps from token to token, changed in place
        self.keys: dict[int, Tensor] = {}  # by layer: [batch, heads, capacity, head_dim]
        self.values: dict[int, Tensor] = {}

    def extend(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Append a layer's new [batch, heads, time, head_dim] keys and values, and return all that it has."""
        batch, heads, time, head_dim = key.shape
        if layer not in self.keys:
            shape = (batch, heads, self.capacity, head_dim)
            self.keys[layer] = key.new_zeros(shape)
            self.values[layer] = value.new_zeros(shape)
        keys = self.keys[layer].narrow(2, 0, self.length + time)
        values = self.values[layer].narrow(2, 0, self.length + time)
        keys.narrow(2, self.length, time).copy_(key)
        values.narrow(2, self.length, time).copy_(value)
        return keys, values
