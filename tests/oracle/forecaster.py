"""The twin of examples/forecaster.cpp. The fixture holds the initial weights, and the losses in its metadata."""

import json
import runpy

import torch
import torch.nn.functional as F
from fixtures import ROOT, save_fixture
from torch import Tensor, nn

HISTORY = 24


class Forecaster(nn.Module):
    def __init__(self, columns: int) -> None:
        super().__init__()
        self.conv = nn.Conv1d(columns, 8, 3, padding=1)
        self.lstm = nn.LSTM(8, 16, num_layers=2, batch_first=True)
        self.head = nn.Linear(16, columns)

    def forward(self, x: Tensor) -> Tensor:
        output, _ = self.lstm(F.leaky_relu(self.conv(x)).transpose(1, 2))
        return self.head(output[:, -1])


def write() -> None:
    series = torch.tensor(runpy.run_path(str(ROOT / "tests/examples/forecaster_test.py"))["series"]())
    windows = ((series - series.mean(0)) / (series.std(0) + 1e-6)).unfold(0, HISTORY + 1, 1)
    model = Forecaster(series.size(1))
    initial = {name: value.clone() for name, value in model.state_dict().items()}
    # With the default eps, rounding errors in the smallest gradients become large steps, in either framework.
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2, eps=1e-5)
    losses = []
    for _ in range(20):
        optimizer.zero_grad()
        loss = F.smooth_l1_loss(model(windows[:, :, :HISTORY]), windows[:, :, HISTORY])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    save_fixture("forecaster", initial, {"losses": json.dumps(losses)})
