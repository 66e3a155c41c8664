"""JetStream engines that share no code with ours, and keep the checkpoint's layout of weights."""

from pathlib import Path

import jax
import numpy as np
from flax import struct
from jetstream.engine import engine_api

from rljax.models.architecture import read_architecture
from rljax.models.layout import weight_table
from tests.plain import PlainModel


class Engine022(engine_api.Engine):
    """Only the 0.2.2 interface: three tokens per call, no log-probs, no stop at an end token."""

    samples_per_slot = 1
    max_concurrent_decodes = 6
    max_prefill_length = 64
    mesh = colocated_cpus = get_prefix_destination_sharding = get_tokenizer = load_params = None

    def __init__(self, settings):
        self.settings = settings
        self.model = PlainModel(Path(settings.model))
        self.rng = np.random.default_rng(settings.seed)

    def init_decode_state(self):
        return [[0]] * self.max_concurrent_decodes

    def prefill(self, *, params, existing_prefix=None, padded_tokens, true_length):
        return padded_tokens.tolist()[:true_length]

    def insert(self, prefix, decode_state, slot):
        return [prefix if index == slot else ids for index, ids in enumerate(decode_state)]

    def generate(self, params, decode_state):
        state = [ids[-100:] for ids in decode_state]
        return state, self.result(*self.draw(params, state, 3))

    def draw(self, params, sequences, count):
        """Appends `count` tokens to each sequence. Returns ResultTokens' fields, and log-probs."""
        self.model.tensors = params
        logprobs = np.zeros((len(sequences), count))
        for slot, index in np.ndindex(logprobs.shape):
            distribution = self.model.distributions(sequences[slot], self.settings.temperature)[-1]
            token = self.rng.choice(len(distribution), p=np.exp(distribution))
            sequences[slot].append(token)
            logprobs[slot, index] = distribution[token]
        data = np.array([[*ids[-count:], *[1] * count, len(ids)] for ids in sequences])
        fields = {
            "data": data,
            "tokens_idx": (0, count),
            "valid_idx": (count, 2 * count),
            "length_idx": (2 * count, 2 * count + 1),
            "samples_per_slot": 1,
        }
        return fields, logprobs

    def result(self, fields, logprobs):
        return engine_api.ResultTokens(**fields)


@struct.dataclass
class ResultWithLogprobs(engine_api.ResultTokens):
    log_prob: np.ndarray = None


class LaterEngine(Engine022):
    """A stand-in for upstream's last interface. Its log-probs are marked by being 0.01 too low."""

    def prefill(self, *, params, existing_prefix=None, padded_tokens, true_length, rng=None):
        assert rng is not None
        ids = padded_tokens.tolist()[:true_length]
        return ids, self.result(*self.draw(params, [ids], 1))

    def result(self, fields, logprobs):
        return ResultWithLogprobs(**fields, log_prob=logprobs - 0.01)


def weight_converter(model):
    """Returns a function from our weights to the checkpoint's tensors."""
    table = weight_table(read_architecture(Path(model)))

    def convert(params):
        tensors = {}
        for name, array in jax.tree.map(np.array, params).items():
            parts = [layer.T for layer in array] if table[name].stacked else [array]
            for index, part in enumerate(parts):
                tensors[table[name].checkpoint_name.format(index)] = part
        return tensors

    return convert


def old(settings):
    return Engine022(settings), weight_converter(settings.model)


def later(settings):
    return LaterEngine(settings), weight_converter(settings.model)
