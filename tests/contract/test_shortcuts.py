"""Work that a compiled step leaves out or does another way, against the hand-written loop."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import stepfn

from ..harness import CAPTURES_GRADIENTS, Twins, assert_wholly_compiled, batch, batches, compiles, cross_entropy
from .test_capture import branching
from .test_kernels import most_bytes_held
from .test_modules import train_in_modules


def operations(step, args):
    """The name and the operands' shapes of each that one call runs."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profiler:
        step(*args)
    return [(event.name, event.input_shapes) for event in profiler.events()]


def names(step, args):
    return {name.partition("::")[2] for name, _ in operations(step, args)}


def trained(setup, data, *args, **options):
    twins = Twins(setup, *args, **options)
    twins.train(data)
    assert_wholly_compiled(twins.step)
    return twins


class Encoder(nn.Module):
    def __init__(self, read, dropout=0.0, **attention):
        super().__init__()
        self.read, self.dropout, self.attention = read, nn.Dropout(dropout), attention
        self.query, self.key, self.norm = nn.Linear(4, 4), nn.Linear(4, 4), nn.LayerNorm(4)
        self.up, self.down = nn.Linear(4, 50), nn.Linear(50, 4)

    def forward(self, x):
        query, key = (layer(x).view(*x.shape[:2], 2, 2).transpose(1, 2) for layer in (self.query, self.key))
        mask = None if self.attention else (x[..., 0, None] * x[:, None, :, 1]).unsqueeze(1)
        mixed = F.scaled_dot_product_attention(query, key, key.sin(), mask, **self.attention)
        x = self.norm(x + self.dropout(mixed.permute(0, 2, 1, 3).reshape(len(x), -1, 4)))
        return self.dropout(self.read(x + self.down(self.dropout(F.gelu(self.up(x)))) * x[:1, :1]))


def edited_afterwards(hidden):
    first = hidden[:, 0]
    hidden.mul_(hidden.detach().mean(1, keepdim=True).tanh())
    return first


# Each with whether the widest layer is needed at one position only.
ENCODERS = {
    "first": (partial(Encoder, lambda hidden: hidden[:, 0], 0.2), True),
    "last": (partial(Encoder, lambda hidden: hidden[:, -1, :], is_causal=True), True),
    "attention dropout": (partial(Encoder, lambda hidden: hidden[:, 1], dropout_p=0.2), True),
    "two positions": (partial(Encoder, lambda hidden: hidden[:, 0] * hidden[:, 1]), False),
    "across positions": (partial(Encoder, lambda hidden: F.layer_norm(hidden.mT.contiguous(), (60,))[:, :, 0]), False),
    "regrouped": (partial(Encoder, lambda hidden: hidden.view(len(hidden), 4, -1)[:, :, 0]), False),
    "edited": (partial(Encoder, edited_afterwards), False),
}


def sentences(lengths):
    return [(torch.randn(3, length, 4), torch.randint(4, (3,))) for length in lengths]


@pytest.mark.parametrize("name", ENCODERS)
def test_positions_that_nothing_reads_are_left_out(cpu, name):
    (model, narrows), data = ENCODERS[name], sentences([60] * 4)
    twins = trained(cpu, data, model)
    assert any([180, 50] in shapes for _, shapes in operations(twins.step, data[0])) != narrows


def test_one_position_of_sequences_of_any_length(cpu):
    twins = trained(cpu, sentences([5, 5, 5, 5, 6, 9, 7, 60]), ENCODERS["first"][0])
    assert len(compiles(twins.step)) == 2
    assert not any([180, 50] in shapes for _, shapes in operations(twins.step, *sentences([60])))


class Messages(nn.Module):
    def __init__(self, gather):
        super().__init__()
        self.gather, self.first, self.last = gather, nn.Linear(5, 6), nn.Linear(6, 3)

    def forward(self, x, senders, receivers):
        return self.last(self.gather(self.first(x), senders, receivers) / 30)


def spread(rows):
    return rows.view(-1, 1).expand(-1, 6)


def added_after_an_edit(x, senders, receivers):
    x = x * 1
    messages = x.index_select(0, senders)
    return x.mul_(2).index_add_(0, receivers, messages).index_add_(0, senders, x[receivers].mul_(3))


GATHERINGS = {
    "indexed": lambda x, senders, receivers: torch.zeros_like(x).index_add_(0, receivers, x[senders - len(x)]),
    "weighted": lambda x, senders, receivers: x.scatter_add(
        0, spread(receivers), x[senders, :1].sin().contiguous() * x.index_select(0, senders)
    ),
    "changed": lambda x, senders, receivers: x.index_add(0, receivers, x.gather(0, spread(senders)).tanh()),
    "edited": added_after_an_edit,
}


def of_nodes(model, x, y, edges):
    return F.cross_entropy(model(x, *edges), y)


@pytest.mark.parametrize("name", GATHERINGS)
def test_messages_along_edges(cpu, name):
    # The last node gets no message, and the longest list is sorted another way.
    data = [(*batch(9), torch.randint(8, (edges, 2)).t()) for edges in (300, 300, 300, 300, 400, 5000, 3)]
    twins = trained(cpu, data, partial(Messages, GATHERINGS[name]), loss_fn=of_nodes, tolerance=1e-4)
    assert "row_sums" in names(twins.step, data[0]) or "_embedding_bag_forward_only" in names(twins.step, data[0])


@pytest.mark.parametrize("end", [0, 1])
@pytest.mark.parametrize("bad", [9, -20])
def test_an_edge_to_no_node_raises_as_it_does_eagerly(cpu, end, bad):
    data = [(*batch(9), torch.randint(9, (2, 300))) for _ in range(4)]
    twins = trained(cpu, data, partial(Messages, GATHERINGS["indexed"]), loss_fn=of_nodes)
    data[0][2][end, 7] = bad + 9 * (end == 0)
    with pytest.raises((IndexError, RuntimeError)) as eager:
        of_nodes(twins.hand.model, *data[0])
    with pytest.raises(eager.type):
        twins.step(*data[0])
    twins.check()


def every_float32():
    values = torch.arange(-(2**31), 2**31, 1021).int().view(torch.float32)
    return torch.cat([values, torch.tensor([0.0, -0.0, 88.72, 88.73, torch.inf, -torch.inf])])


@pytest.mark.kernels
@pytest.mark.skipif(not CAPTURES_GRADIENTS, reason="torch 2.9 does not capture gradients inside a loss")
def test_exp_and_gelu_over_all_of_float32(cpu):
    def functions(x):
        x = x.detach().requires_grad_()
        results = [F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x)]
        return x.exp(), *results, *(torch.autograd.grad(y, x, torch.ones_like(x))[0] for y in results)

    def loss_fn(model, x):
        return model(torch.ones(1)).sum(), functions(x)

    model, values = nn.Linear(1, 1), every_float32()
    values = values[values.isnan() | (values.abs() < 1e12)]  # a cube must not overflow
    step = stepfn.make_train_step(model, torch.optim.SGD(model.parameters()), loss_fn=loss_fn, compile=True)
    (exp, *others), (exact_exp, *exact) = step(values).aux, [y.detach().float() for y in functions(values.double())]
    torch.testing.assert_close(exp, exact_exp, rtol=4 * 2**-24, atol=2**-148, equal_nan=True)
    torch.testing.assert_close(others, exact, rtol=2e-6, atol=2e-6, equal_nan=True)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy_with_ignored_labels_and_a_second_reader(cpu, reduction):
    def loss_fn(model, x, y):
        logits = model(x)
        scores = logits.log_softmax(1)
        alone = F.cross_entropy(logits * 2, y, ignore_index=1, reduction=reduction)
        return (alone * alone).mean() / 50 + F.nll_loss(scores, y) + scores[:, 0].mean()

    trained(cpu, batches(5), loss_fn=loss_fn)


CONVOLUTIONS = {
    "pointwise": lambda: nn.Conv2d(4, 6, 1),
    "patches": lambda: nn.Conv2d(4, 6, (4, 3), (4, 3)),
    "one pixel": lambda: nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(4, 6, 1), nn.Upsample(scale_factor=3)),
    "depthwise": lambda: nn.Conv2d(4, 4, 5, padding=2, groups=4),
    "strided depthwise": lambda: nn.Conv2d(4, 4, (3, 7), (2, 4), (0, 1), groups=4, bias=False),
    "long rows": lambda: nn.Conv2d(4, 4, (1, 4), groups=4),
}


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *((name, torch.contiguous_format) for name in CONVOLUTIONS),
        *((name, torch.channels_last) for name in ("pointwise", "depthwise")),
    ],
    ids=str,
)
def test_convolutions_as_products_and_sums(cpu, name, layout):
    def model():
        layers = nn.Conv2d(2, 4, 3), CONVOLUTIONS[name](), nn.Dropout(0.2), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        return nn.Sequential(*layers).to(memory_format=layout)

    trained(cpu, [(torch.randn(3, 2, 11, 12), torch.randint(4, (3,))) for _ in range(5)], model)


@pytest.mark.kernels
def test_a_running_mean_that_is_zero_on_paper_is_no_fault(cpu):
    def model():
        mixing = nn.Conv2d(8, 24, 1, bias=False)
        return nn.Sequential(
            nn.BatchNorm2d(8, affine=False), mixing, nn.BatchNorm2d(24), nn.AvgPool2d(16), nn.Flatten()
        )

    slopes = torch.linspace(-3, 3, 16).view(16, 1, 1, 1)
    trained(cpu, [(torch.randn(16, 8, 16, 16) + slopes, torch.randint(24, (16,))) for _ in range(4)], model)


class Checkpointed(nn.Module):
    def __init__(self, depth=1):
        super().__init__()
        blocks = (nn.Sequential(nn.Linear(5, 64), nn.GELU(), nn.Linear(64, 5)) for _ in range(depth))
        self.blocks, self.unused, self.is_checkpointed = nn.ModuleList(blocks), nn.Linear(5, 5), True

    def through(self, block, x, scale):
        return x + block(x) * scale, self.unused(x), x.detach().sign()

    def forward(self, x):
        run = partial(checkpoint, self.through, use_reentrant=False) if self.is_checkpointed else self.through
        for block in self.blocks:
            x, _, signs = run(block, x, scale=0.5)
        return x + signs


@pytest.mark.kernels
def test_checkpoints_in_one_graph_still_drop_their_activations(cpu):
    data = batches(4, 2048)
    twins = trained(cpu, data, partial(Checkpointed, 6), tolerance=1e-4)
    ours, by_hand = (most_bytes_held(partial(train, *data[0])) for train in (twins.step, twins.hand))
    twins.hand.model.is_checkpointed = False
    assert ours <= 1.1 * by_hand < 0.6 * most_bytes_held(partial(twins.hand, *data[0]))


def test_a_checkpoint_that_changes_state_changes_it_as_often_as_it_does_eagerly(cpu):
    def loss_fn(model, x, y):
        def counting(x):
            model.calls = getattr(model, "calls", 0) + 1
            return model(x).sin()

        return F.cross_entropy(checkpoint(counting, x, use_reentrant=False), y)

    def normalising(model, x, y):
        return F.cross_entropy(checkpoint(model, x, use_reentrant=False).sin(), y)

    twins = Twins(cpu, loss_fn=loss_fn, steps_down=True)
    twins.train(batches(5))
    assert twins.model.calls == twins.hand.model.calls == 10
    Twins(cpu, lambda: nn.BatchNorm1d(5), loss_fn=normalising, steps_down=True).train(batches(5))


def penalised(model, x, y):
    x = x.detach().requires_grad_()
    outputs = model(x)
    outputs = outputs[0] if isinstance(outputs, tuple) else outputs
    return torch.autograd.grad(outputs.sin().sum(), x, create_graph=True)[0].square().mean() + outputs.mean()


@pytest.mark.parametrize("model", [Checkpointed, partial(nn.GRU, 5, 3), partial(nn.RNN, 5, 3)])
def test_a_second_derivative_through_a_checkpoint_or_a_recurrent_layer(cpu, model):
    twins = Twins(cpu, model, loss_fn=penalised, steps_down=True)
    twins.train(batches(5))
    assert "check found" not in twins.step.explain()


@pytest.mark.parametrize(
    "options", [{"num_layers": 2, "dropout": 0.3, "bidirectional": True}, {"bias": False, "dtype": torch.float64}]
)
def test_a_gru_from_a_learned_state(cpu, options):
    def loss_fn(model, x, y):
        start = model.weight_hh_l0[: model.num_layers * (1 + model.bidirectional) * 2].view(-1, 2, 4)
        outputs, final = model(x.view(4, 2, 5).to(start.dtype), start)
        return outputs.sin().mean() + (final * start).square().mean()

    twins = trained(cpu, batches(5), partial(nn.GRU, 5, 4, **options), loss_fn=loss_fn)
    assert "gru_cell" not in names(twins.step, batch())


class WithItsLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 3))

    def forward(self, x, y):
        logits = self.body(x)
        return F.cross_entropy(logits.view(-1, 3), y), logits


def test_a_module_that_returns_a_loss_and_the_logits_that_it_is_made_from(cpu):
    def loss_fn(model, x, y):
        loss, logits = model(x, y)
        logits.register_hook(lambda grad: grad * 3 * float(grad.abs().max() > 0))
        return loss + cross_entropy(nn.Identity(), logits, 2 - y)

    train_in_modules(cpu, WithItsLoss, loss_fn, batches(6), ["WithItsLoss"])


def masked_rows(model, x, y):
    hidden = model(x)[y > 0]
    return (F.gelu(hidden[:, :2]).sum() + hidden[:, :2][:, 0].sum() + F.cross_entropy(hidden, y[y > 0])) / 8


def editing_a_copy_of_a_position(model, x, y):
    first = model(x.view(2, 4, 5))[:, 0]
    return first.contiguous().clamp_(max=0.1).mean() + first.square().mean()


def editing_messages_through_data(model, x, y):
    hidden, edges = model(x), torch.arange(300) % 8
    messages = hidden[edges]
    messages.data.clamp_(-0.1, 0.1)
    return hidden.index_add(0, edges.flip(0), messages).square().mean() / 30


def with_a_teacher_in_inference_mode(model, x, y):
    with torch.inference_mode():
        target = F.gelu(x[:, :3].contiguous()[y] * 2)
    return F.mse_loss(model(x), target.clone())


def casting_to_a_weights_type(model, x, y):
    return model[2](model[0](x.view(1, 8, 5)).to(model[2].weight))[:, 7].square().mean()


@pytest.mark.parametrize(
    "loss_fn",
    [
        masked_rows,
        editing_a_copy_of_a_position,
        editing_messages_through_data,
        with_a_teacher_in_inference_mode,
        casting_to_a_weights_type,
    ],
)
def test_what_a_shortcut_must_leave_alone(cpu, loss_fn):
    if loss_fn is masked_rows and torch.__version__ < "2.13":
        pytest.skip("torch 2.9 does not capture a boolean mask")
    trained(cpu, batches(5), loss_fn=loss_fn)


def test_a_checkpoints_output_that_is_edited_under_a_view(cpu):
    def loss_fn(model, x, y):
        logits, part = checkpoint(lambda x: (h := model(x) + 1, h[:, :2]), x, use_reentrant=False)
        return F.cross_entropy(logits.mul_(2), y) + part.square().mean()

    twins = Twins(cpu, loss_fn=loss_fn, steps_down=True)
    twins.train(batches(5))
    assert "check found" not in twins.step.explain()


def test_a_module_that_draws_after_one_of_its_outputs(cpu):
    class Sampling(WithItsLoss):
        def forward(self, x):
            means = self.body(x)
            return means + torch.randn_like(means), means

    def loss_fn(model, x, y):
        return branching(lambda x: sum(model(x)), x, y)

    train_in_modules(cpu, Sampling, loss_fn, batches(6), ["Sequential"])
