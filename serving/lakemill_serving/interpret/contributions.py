"""`inspect attribution`: a logit difference, split into what each head and MLP writes directly towards it."""

import torch

from lakemill_serving.interpret.activations import last_stream, logit_difference, run
from lakemill_serving.interpret.report import Grid, InspectReport, by_head, largest
from lakemill_serving.interpret.subject import ModelSource, open_subject
from lakemill_serving.loading import ConfigSource


class Attribution(InspectReport):
    _template = "attribution.html"

    tokens: list[str]
    answer: str
    against: str
    logit_difference: float  # the sum of the four fields below
    embedding: float
    heads: Grid  # [layer][head]
    mlps: list[float]
    biases: float  # of the attention output projections and the final norm

    def _largest(self, count: int) -> list[tuple[str, float]]:
        parts = {f"head {head}": value for head, value in by_head(self.heads).items()}
        parts |= {f"MLP {layer}": value for layer, value in enumerate(self.mlps)}
        return largest(parts | {"embedding": self.embedding, "biases": self.biases}, count)

    def __str__(self) -> str:
        lines = [f"Logit of {self.answer!r} minus {self.against!r}: {self.logit_difference:+.3f}. Its largest parts:"]
        return "\n".join(lines + [f"  {name:<11} {value:+.3f}" for name, value in self._largest(8)])


@torch.no_grad()
def attribution(
    model: ModelSource, prompt: str, *, answer: str, against: str, config: ConfigSource = None
) -> Attribution:
    """Each component's direct contribution to the logit of `answer` minus that of `against`, after the prompt."""
    subject = open_subject(model, config)
    network, ids = subject.network, subject.encode(prompt)
    right, wrong = subject.answers(prompt, answer, against)
    cache = run(network, torch.tensor([ids]), keep=("resid", "z", "mlp"))
    stream = last_stream(network, cache)
    readout, offset = network.linear_readout(stream[0], network.unembedding[right] - network.unembedding[wrong])
    layers = range(network.layers)
    biases = [bias for layer in layers if (bias := network.output_weights(layer)[1]) is not None]
    whole = logit_difference(network, stream, torch.tensor([[right, wrong]])).item()
    warnings = subject.spacing_warnings(prompt, answer, against)
    if whole <= 0:
        warnings.append(f"The model prefers {against!r} to {answer!r} here, so these parts explain a wrong answer.")
    return Attribution(
        model=subject.name,
        warnings=warnings,
        tokens=subject.pieces(ids),
        answer=answer,
        against=against,
        logit_difference=whole,
        embedding=float(cache["resid", 0][0, -1] @ readout),
        heads=[(network.head_outputs(layer, cache["z", layer][0, -1]) @ readout).tolist() for layer in layers],
        mlps=[float(cache["mlp", layer][0, -1] @ readout) for layer in layers],
        biases=float(offset + sum(bias @ readout for bias in biases)),
    )
