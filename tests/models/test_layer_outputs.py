"""What a dropped layer returns, for the ways in which transformers' releases build a layer's tuple."""

import pytest

from zoo.depth.layer_outputs import outputs_of
from zoo.errors import InputError


class Literal:
    def forward(self, hidden_states, position_bias=None):
        hidden_states, position_bias, attn_weights = self.attention(hidden_states, position_bias)
        return hidden_states, position_bias, attn_weights


class Piecewise:
    def forward(self, hidden_states, position_bias=None, output_attentions=False):
        hidden_states, position_bias, attn_weights = self.attention(hidden_states, position_bias)
        outputs = (hidden_states, position_bias)
        if output_attentions:
            outputs += (attn_weights,)
        return outputs


class Sliced:
    def forward(self, hidden_states, position_bias=None):
        attended = self.attention(hidden_states, position_bias)
        outputs = (attended[0],)
        return outputs + attended[1:]


@pytest.mark.parametrize("layer", [Literal, Piecewise])
def test_a_dropped_layer_hands_on_the_state_that_it_was_given(layer):
    assert outputs_of(layer).carries_state
    assert outputs_of(layer).of_dropped("x", {"position_bias": "bias"}) == ("x", "bias", None)


def test_a_slice_that_may_hide_state_is_refused():
    with pytest.raises(InputError, match="Sliced returns varies"):
        outputs_of(Sliced)
