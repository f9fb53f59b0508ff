"""The twin of tests/nn/recurrent_test.cpp."""

import torch
from fixtures import fill_parameters, noise, save_fixture
from torch import Tensor, nn
from torch.nn.utils import rnn

LENGTHS = [2, 4, 1]


def results_of(module: nn.Module, leaves: list[Tensor], outputs: list[Tensor]) -> dict[str, Tensor]:
    torch.autograd.backward(outputs, [noise(tuple(y.shape), 50 + number) for number, y in enumerate(outputs)])
    named = [*((f"input {i}", leaf) for i, leaf in enumerate(leaves)), *module.named_parameters()]
    return {f"output {i}": y for i, y in enumerate(outputs)} | {f"gradient of {n}": t.grad for n, t in named}


def record(
    module: nn.Module, shape: tuple[int, ...], state_shape: tuple[int, ...] = (), packs: bool = False
) -> dict[str, Tensor]:
    fill_parameters(module.double())
    is_lstm = isinstance(module, nn.LSTM | nn.LSTMCell)
    x = noise(shape, 100).requires_grad_()
    states = [noise(state_shape, 101 + i).requires_grad_() for i in range(1 + is_lstm if state_shape else 0)]
    initial = (tuple(states) if is_lstm else states[0]) if states else None
    if isinstance(module, nn.RNNCellBase):
        return results_of(module, [x, *states], list(module(x, initial)) if is_lstm else [module(x, initial)])
    output, last = module(rnn.pack_padded_sequence(x, LENGTHS, module.batch_first, False) if packs else x, initial)
    if packs:
        output = rnn.pad_packed_sequence(output, module.batch_first, total_length=5)[0]
    return results_of(module, [x, *states], [output, *(last if is_lstm else [last])])


def record_gradients(module: nn.Module) -> dict[str, Tensor]:
    """The outputs are first derivatives, so the gradients are second ones."""
    fill_parameters(module.double())
    x = noise((3, 5, 2), 100).requires_grad_()
    output, last = module(rnn.pack_padded_sequence(x, LENGTHS, True, False))
    total = output.data.square().sum() + sum(
        state.square().sum() for state in (last if isinstance(last, tuple) else [last])
    )
    return results_of(module, [x], list(torch.autograd.grad(total, [x, module.weight_hh_l0], create_graph=True)))


def write() -> None:
    tensors: dict[str, Tensor] = {}
    for kind, layer, cell in (("LSTM", nn.LSTM, nn.LSTMCell), ("GRU", nn.GRU, nn.GRUCell)):
        records = {
            "plain": record(layer(2, 3), (4, 3, 2)),
            "one sequence": record(layer(2, 3, bias=False, batch_first=True), (4, 2), (1, 3)),
            "stacked": record(layer(2, 2, 2, batch_first=True, bidirectional=True), (3, 5, 2), (4, 3, 2)),
            "lengths": record(layer(2, 2, 2, batch_first=True, bidirectional=True), (3, 5, 2), (4, 3, 2), packs=True),
            "second derivatives": record_gradients(layer(2, 2, 2, batch_first=True, bidirectional=True)),
            "cell": record(cell(2, 3), (2, 2), (2, 3)),
            "cell of one sample": record(cell(2, 3, bias=False), (2,)),
        }
        tensors |= {f"{kind}/{name}/{key}": value for name, found in records.items() for key, value in found.items()}

    sequences = [noise((length, 2), length) for length in LENGTHS]
    tensors |= {f"packing/{name}": value for name, value in rnn.pack_sequence(sequences, False)._asdict().items()}
    tensors["packing/right"] = rnn.pad_sequence(sequences)
    tensors["packing/left"] = rnn.pad_sequence(sequences, True, -1.0, "left")
    levels = torch.tensor([0.02, 0.5, 0.98])
    tensors["quantiles/LSTM"] = nn.LSTM(400, 25).weight_ih_l0.quantile(levels)
    save_fixture("recurrent", tensors)
