"""The twins of examples/gan.cpp and examples/contrastive.cpp, for tests/tools/gradient_examples_test.cpp."""

import torch
from fixtures import save_fixture
from torch import Tensor, nn
from torch.nn import functional

STEPS = 20


class Perceptron(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.fc1, self.fc2, self.fc3 = nn.Linear(inputs, 32), nn.Linear(32, 32), nn.Linear(32, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc3(functional.silu(self.fc2(functional.silu(self.fc1(x)))))


def first_weights(module: nn.Module) -> dict[str, Tensor]:
    return {name: value.clone() for name, value in module.state_dict().items()}


def gan() -> dict[str, Tensor]:
    generator, critic = Perceptron(4, 2), Perceptron(2, 1)
    start = first_weights(nn.ModuleDict({"generator": generator, "critic": critic}))
    draws = torch.rand(STEPS, 32, 6)
    critic_optimizer = torch.optim.Adam(critic.parameters(), lr=4e-3, betas=(0.5, 0.9))
    generator_optimizer = torch.optim.Adam(generator.parameters(), lr=1e-3, betas=(0.5, 0.9))
    losses = []
    for drawn in draws:
        angle, mix, noise = drawn.split([1, 1, 4], 1)
        real = torch.cat([torch.cos(6.283185 * angle), torch.sin(6.283185 * angle)], 1)
        fake = generator(4 * noise - 2)

        critic_optimizer.zero_grad()
        x = (real + mix * (fake - real)).detach().requires_grad_()
        (slope,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
        critic_loss = critic(fake.detach()).mean() - critic(real).mean() + 0.5 * (slope.norm(dim=1) - 1).square().mean()
        critic_loss.backward()
        critic_optimizer.step()

        generator_optimizer.zero_grad()
        generator_loss = -critic(fake).mean()
        generator_loss.backward()
        generator_optimizer.step()
        losses += [critic_loss, generator_loss]
    return start | {"draws": draws, "losses": torch.stack(losses)}


def contrastive() -> dict[str, Tensor]:
    """In one process, which holds the whole batch."""
    encoder = nn.ModuleDict({"hidden": nn.Linear(6, 32), "head": nn.Linear(32, 8)})
    start = first_weights(encoder)
    views = torch.randn(STEPS, 1, 24, 6) + 0.2 * torch.randn(STEPS, 2, 24, 6)
    optimizer = torch.optim.AdamW(encoder.parameters(), lr=1e-2)
    losses = []
    for pair in views:
        queries, keys = functional.normalize(encoder["head"](functional.gelu(encoder["hidden"](pair))), dim=-1)
        optimizer.zero_grad()
        loss = functional.cross_entropy(queries @ keys.T / 0.1, torch.arange(len(keys)))
        loss.backward()
        optimizer.step()
        losses.append(loss)
    return start | {"views": views, "losses": torch.stack(losses)}


def write() -> None:
    save_fixture("example_gan", gan())
    save_fixture("example_contrastive", contrastive())
