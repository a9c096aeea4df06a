"""What the encodings save, lose and cost, on the activations of real models."""

import functools
import shutil
import statistics
import time
from pydoc_data.topics import topics

import bench_remote
import torch
from harness import BATCH, daemon, heading, report, report_rates
from s3 import Server, obstacle

MODELS = {"openai-community/gpt2": (2, 6, 10), "HuggingFaceTB/SmolLM2-135M": (3, 15, 27)}
MIDDLE = "openai-community/gpt2", 6
CONTEXT, DOCUMENTS = 256, 192
ENCODINGS = {"int8": (0.54, 1e-4, 1.8), "int6": (0.42, 1.5e-3, 2.3), "int4": (0.30, 2.5e-2, 3.2)}
"""The targets for size, unexplained variance, and the rate from a bucket."""
KINDS = [None, *ENCODINGS]
ROUNDS = 5


@functools.cache
def activations(name):
    """By layer, bf16 of [documents, context, width]. Each starts with the end-of-text token."""
    import transformers

    transformers.logging.set_verbosity_error()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval()
    tokens = torch.tensor(tokenizer(" ".join(" ".join(topics.values()).split())).input_ids)
    tokens = tokens[: DOCUMENTS * CONTEXT].view(-1, CONTEXT)
    tokens[:, 0] = tokenizer.eos_token_id
    layers = {layer: [] for layer in MODELS[name]}
    for batch in tokens.split(8):
        with torch.inference_mode():
            states = model(batch, output_hidden_states=True, use_cache=False).hidden_states
        for layer, outputs in layers.items():
            outputs.append(states[layer + 1].bfloat16())
    return {layer: torch.cat(outputs) for layer, outputs in layers.items()}


def write(cache, name, documents, encoding, size=0, **options):
    """In calls of 16 documents, of which the first calibrates; repeated to fill `size`."""
    with cache.writer(name, encoding=encoding, **options) as writer:
        for batch in documents.split(16) * max(round(size / documents.nbytes), 1):
            writer.add_batch({"x": batch})


def unexplained(decoded, given):
    decoded, given = decoded.flatten(0, 1).double(), given.flatten(0, 1).double()
    return ((decoded - given).square().sum() / (given - given.mean(0)).square().sum()).item()


def as_fp8(documents):
    scales = documents.float().abs().amax(-1, keepdim=True) / 448
    return ((documents / scales).to(torch.float8_e4m3fn).float() * scales).bfloat16()


def report_loss(title, decoded, given, **target):
    losses = unexplained(decoded[:, 1:], given[:, 1:]), unexplained(decoded, given)
    report(title, "{:.1e}; {:.1e}".format(*losses), max(losses), **target)


def loss(cache, folder, size):
    heading("Unexplained variance: without each document's first token; with it")
    for model, layer in [(model, layer) for model, layers in MODELS.items() for layer in layers]:
        given, title = activations(model)[layer], f"{model.split('/')[1]}, layer {layer}"
        report_loss(f"{title}, fp8 with a scale for each row", as_fp8(given), given)
        for encoding, (_, most, _) in ENCODINGS.items():
            write(cache, "loss", given, encoding)
            dataset = cache.dataset("loss")
            decoded = torch.stack([dataset[key]["x"] for key in dataset])
            report_loss(f"{title}, {encoding}", decoded, given, at_most=most)
            cache.remove("loss")


def warm_rate(loader):
    start = time.perf_counter()
    served = sum(batch["x"].nbytes for batch in loader)
    return served / (time.perf_counter() - start)


def speed(cache, folder, size):
    for model, layers in MODELS.items():
        documents = activations(model)[layers[1]]
        heading(f"{size / 1e9:.2g} GB of {model.split('/')[1]}'s layer {layers[1]}, over bf16")
        writes, reads, disk = ({kind: [] for kind in KINDS} for _ in range(3))
        for turn in range(ROUNDS):
            for kind in KINDS:
                start = time.perf_counter()
                write(cache, "speed", documents, kind, size)
                seconds, dataset = time.perf_counter() - start, cache.dataset("speed")
                writes[kind].append(dataset.num_rows * documents[0, 0].nbytes / seconds)
                disk[kind] = cache.show("speed")["disk_bytes"]
                with dataset.rows(BATCH, seed=turn) as loader:
                    reads[kind] += [warm_rate(loader) for _ in range(4)][1:]
                cache.remove("speed")
        for kind, (most, _, _) in ENCODINGS.items():
            ratio = disk[kind] / disk[None]
            report(f"Bytes on disk, {kind}", f"{ratio:.3f}", ratio, at_most=most)
        for title, rates, targets in [
            ("Rows a second, warm", reads, {"int8": 1.0}),
            ("Writing, in bf16 bytes taken", writes, dict.fromkeys(ENCODINGS, 1.3)),
        ]:
            for kind in ENCODINGS:
                ours, plain = statistics.median(rates[kind]), statistics.median(rates[None])
                report_rates(f"{title}, {kind}", ours, plain, at_least=targets.get(kind))


def bucket(cache, folder, size):
    if reason := obstacle():
        print(f"There is no S3 server, so encodings are not measured from a bucket: {reason}")
        return
    heading("Rows a second from a bucket that gives 100 MB/s, over bf16")
    (folder / "server").mkdir()
    with Server(folder / "server") as server:
        bench, rates = bench_remote.Bench(folder, server, size, False), {}
        bench.window //= 4  # Well below the smallest of the datasets.
        for kind in KINDS:
            name, options = f"encoded-{kind}", {"storage_options": server.options}
            write(cache, server.url(name), activations(MIDDLE[0])[MIDDLE[1]], kind, size, **options)
            bench.written.add(name)
            epoch = bench.timed(name, total_rate=100e6)
            rates[kind] = epoch.served / epoch.seconds
    for kind, (_, _, least) in ENCODINGS.items():
        report_rates(kind, rates[kind], rates[None], at_least=least)


class TopK(torch.nn.Module):
    def __init__(self, width, latents=1536, active=32):
        super().__init__()
        directions = torch.nn.functional.normalize(torch.randn(latents, width))
        self.encoder = torch.nn.Parameter(directions.T / 2)
        self.decoder, self.active = torch.nn.Parameter(directions), active

    def loss(self, x):
        values, chosen = (x @ self.encoder).topk(self.active)
        made = torch.nn.functional.embedding_bag(
            chosen, self.decoder, per_sample_weights=values.relu(), mode="sum"
        )
        return (made - x).square().mean()


def trained_loss(rows, held_out, seed, steps=600):
    """Each seed has the same start and the same batches for every encoding."""
    torch.manual_seed(seed)
    mean, scale = rows.mean(0), (rows - rows.mean(0)).std()
    model = TopK(rows.shape[1])
    optimizer = torch.optim.Adam(model.parameters(), 2e-3, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for picks in torch.randint(len(rows), (steps, 512)):
        optimizer.zero_grad()
        model.loss((rows[picks] - mean) / scale).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        return (model.loss((held_out - mean) / scale) * scale**2 / held_out.var(0).mean()).item()


def autoencoder(cache, folder, size):
    heading("An autoencoder's unexplained variance on unencoded rows that it has not seen")
    documents = activations(MIDDLE[0])[MIDDLE[1]]
    unseen = torch.arange(len(documents)) % 8 == 7
    held_out, losses = documents[unseen, 1:].flatten(0, 1).float(), {}
    for kind in KINDS:
        write(cache, "training", documents[~unseen], kind)
        dataset = cache.dataset("training")
        rows = torch.cat([dataset[key]["x"][1:] for key in dataset]).float()
        losses[kind] = torch.tensor([trained_loss(rows, held_out, seed) for seed in range(3)])
        cache.remove("training")
        change = 100 * (losses[kind].mean() / losses[None].mean() - 1).item()
        result = ", ".join(f"{each:.4f}" for each in losses[kind]) + f"; {change:+.2f}%"
        most = 1 if kind in ("int8", "int6") else None
        report(
            f"Trained on {kind or 'bf16'}: three seeds; over bf16",
            result,
            abs(change),
            at_most=most,
        )


def run(folder, size, measures):
    folder = folder / "encodings"
    folder.mkdir()
    with daemon(folder / "store") as cache:
        for measure in (loss, speed, bucket, autoencoder):
            if measure.__name__ in measures:
                measure(cache, folder, size)
    shutil.rmtree(folder)
