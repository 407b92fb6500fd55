"""Plugins that look into a rank, or make trouble in it."""

import functools
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

from plugins.fast.parts import Part
from plugins.speed import SpeedPlugin
from recipes import Plugin
from recipes.compat.models import quantizable_layers
from recipes.core.layout import ParallelLayout
from recipes.core.quantizer import Quantizer
from recipes.doctor.conditions import LongRows, ShortOfMemory  # noqa: F401


def on(trainer, **hooks):
    from transformers import TrainerCallback

    def method_of(hook):
        def method(self, args, state, control, **_):
            hook(state)

        return method

    methods = {name: method_of(hook) for name, hook in hooks.items()}
    trainer.add_callback(type("Probe", (TrainerCallback,), methods)())


class CountShards(Plugin):
    """Notes how many numbers of the weights and of the optimizer's state this rank really holds."""

    def attach(self, trainer, run):
        def held(tensor):
            return (tensor.to_local() if hasattr(tensor, "to_local") else getattr(tensor, "ds_tensor", tensor)).numel()

        def count(state):
            optimizer = trainer.optimizer
            while hasattr(optimizer, "optimizer"):
                optimizer = optimizer.optimizer
            counts = {
                "weights": sum(map(held, trainer.model.parameters())),
                "optimizer": sum(held(entry["exp_avg"]) for entry in optimizer.state.values()),
            }
            (run.folder / f"held{trainer.args.process_index}.json").write_text(json.dumps(counts))

        on(trainer, on_train_end=count)


class OwnMetrics(Plugin):
    """Token accuracy twice over, by the two ways in which users write metrics, and a callback."""

    def attach(self, trainer, run):
        def compute_metrics(prediction):
            guesses, labels = prediction.predictions[:, :-1], prediction.label_ids[:, 1:]
            return {"rows": len(labels), "hits": (guesses == labels)[labels != -100].mean()}

        trainer.row_metrics["nll"] = lambda logits, labels: -logits.log_softmax(-1).gather(1, labels[:, None])
        trainer.preprocess_logits_for_metrics = lambda logits, labels: logits.argmax(-1)
        trainer.compute_metrics = compute_metrics
        on(
            trainer,
            on_epoch_end=lambda state: (run.folder / f"epoch{state.epoch:g}-{trainer.args.process_index}").touch(),
        )


class FirstRankScores(Plugin):
    """Its callback adds a tensor, and something that is no number, on the first rank alone."""

    def attach(self, trainer, run):
        import torch
        from transformers import TrainerCallback

        class Scoring(TrainerCallback):
            def on_evaluate(self, args, state, control, metrics, **_):
                if state.is_world_process_zero:
                    metrics |= {"eval_steps": torch.tensor(state.global_step), "remark": "fine"}

        trainer.add_callback(Scoring())


class Trouble(Plugin):
    """Does a deed on one rank (or on all, for -1) before one step, unless a file named `calm` exists.

    With `step="any"`, that is the first step at which the file is gone.
    """

    def __init__(self, deed, rank=1, step=1):
        self.deed, self.rank, self.step = deed, rank, step

    def attach(self, trainer, run):
        def act(state):
            if (
                self.step in (state.global_step, "any")
                and self.rank in (-1, trainer.args.process_index)
                and not Path("calm").exists()
            ):
                getattr(self, f"_{self.deed}")()

        on(trainer, on_step_begin=act)

    def _raise(self):
        raise ZeroDivisionError("on purpose")

    def _die(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def _freeze(self):
        os.kill(os.getpid(), signal.SIGSTOP)

    def _sleep(self):
        time.sleep(600)

    def _toil(self):
        """Long waits on one line that are not stalls: for a download, then for a compiler."""
        writer = "import time\nfor _ in range(40):\n    open('part', 'wb').write(bytes(1 << 20)); time.sleep(0.2)"
        import threading

        thread = threading.Thread(target=exec, args=(writer,))
        thread.start()
        thread.join()
        subprocess.run([sys.executable, "-c", "import time\nwhile time.process_time() < 8: pass"], check=True)


class MoreParts(SpeedPlugin):
    def __init__(self, parts):
        self._more = {Part[name] for name in parts}

    def _parts(self, run):
        return sorted({*super()._parts(run), *self._more}, key=list(Part).index)


class OutOfMemory(Plugin):
    """On one rank, a training pass of more than so many tokens fails as it would on a full GPU."""

    def __init__(self, tokens, rank=0, from_step=0):
        self._tokens, self._rank, self._from_step = tokens, rank, from_step

    def attach(self, trainer, run):
        import torch

        def fail(module, arguments):
            is_due = module.training and trainer.state.global_step >= self._from_step
            if is_due and trainer.args.process_index == self._rank and arguments[0].numel() > self._tokens:
                raise torch.OutOfMemoryError("out of memory")

        trainer.model.get_input_embeddings().register_forward_pre_hook(fail)
        trainer.has_dry_run = True  # as on a GPU


class RunsOut(Plugin):
    """In one step on one rank, memory runs out between the two layers, unless a file named `calm` exists."""

    def __init__(self, where, step=3, rank=0, spared=0, times=1):
        """The first `spared` passes get through, and the next `times` fail."""
        self._where, self._step, self._rank, self._failing = where, step, rank, range(spared, spared + times)

    def attach(self, trainer, run):
        import torch

        from plugins.fast.padding_free import decoder_layers

        passes = itertools.count()

        def fail(*_):
            if next(passes) in self._failing and not Path("calm").exists():
                raise torch.OutOfMemoryError("CUDA out of memory")

        def before(layer, arguments):
            is_due = (trainer.state.global_step + 1, trainer.args.process_index) == (self._step, self._rank)
            if is_due and layer.training != (self._where == "scoring"):
                arguments[0].register_hook(fail) if self._where == "backward" else fail()

        decoder_layers(trainer.model)[-1].register_forward_pre_hook(before)


class LossScale(Plugin):
    def __init__(self, power):
        self._power = power

    def attach(self, trainer, run):
        trainer.accelerator.scaler._init_scale = 2.0**self._power


class RewritesNans(Plugin):
    """CUDA's `_foreach_copy_` takes 16-bit floats through fp32, and every NaN comes back as the same one."""

    def __init__(self, bits):
        self._bits = bits

    def adapt_model(self, model, run):
        import torch

        usual = torch._foreach_copy_

        def copy(targets, sources):
            usual(targets, sources)
            for target in targets:
                if target.is_floating_point() and 8 * target.itemsize == self._bits:
                    target.masked_fill_(target.isnan(), torch.nan)

        torch._foreach_copy_ = copy
        return model


class LeftOnTheHost(Plugin):
    def attach(self, trainer, run):
        import torch

        trainer.model.get_input_embeddings().register_forward_hook(lambda _, __, states: states + torch.zeros(64))


class Broken(Plugin):
    """Breaks fused LoRA in fp16, has DDP's ranks keep their gradients to themselves, and crashes ZeRO-3."""

    def attach(self, trainer, run):
        from recipes.training import step_trainer
        from tests.support.faults import FAULTS

        if run.plan.precision.value == "fp16":
            FAULTS["a wrong LoRA scale"][1]().start()
            on(trainer, on_train_end=lambda _: mock.patch.stopall())
        step_trainer.average_gradients = lambda model: None
        if run.plan.parallel.value == "zero3":
            raise ZeroDivisionError("on purpose")


class CountState(Plugin):
    """Writes the bytes of all tensors that are alive before the second optimizer step, and the plan's for them."""

    def attach(self, trainer, run):
        import gc

        import torch
        from transformers import TrainerCallback

        class Counting(TrainerCallback):
            def on_pre_optimizer_step(self, args, state, control, **_):
                gc.collect()
                tensors = [item for item in gc.get_objects() if issubclass(type(item), torch.Tensor)]
                tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
                storages = {getattr(one, "_local_tensor", one).untyped_storage() for one in tensors if not one.is_meta}
                memory = run.plan.memory.value
                counts = [sum(one.nbytes() for one in storages), memory.weights + memory.gradients + memory.optimizer]
                (run.folder / f"state{args.process_index}.json").write_text(str(counts))

        trainer.add_callback(Counting())


class Mishap(Plugin):
    """Does what the file `mishap` says, as in "SIGKILL saving 5". A file leaves the run's fingerprint alone."""

    def attach(self, trainer, run):
        import resource

        if not Path("mishap").exists():
            return
        deed, moment, *steps = Path("mishap").read_text().split()
        name = {"saving": "_save_rng_state", "stepping": "compute_loss", "publishing": "save_model"}[moment]
        usual = getattr(trainer, name)

        def troubled(*arguments, **named):
            result = usual(*arguments, **named)
            if str(trainer.state.global_step + (moment == "stepping")) not in steps or named.get("_internal_call"):
                return result
            if deed in ("nan", "zero"):
                return result * {"nan": float("nan"), "zero": 0}[deed]
            if deed == "full":  # the disk takes no file of any size
                resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
            elif deed == "SIGKILL" or trainer.args.process_index == trainer.args.world_size - 1:
                for one in deed.split(","):
                    signal.raise_signal(signal.Signals[one])
            return result

        setattr(trainer, name, troubled)


class NoteLayers(Plugin):
    """Each rank writes how many 4-bit layers it has, and how many of its weights are only shards."""

    def attach(self, trainer, run):
        def note():
            four_bits = sum(type(weight).__name__ == "Params4bit" for weight in trainer.model.parameters())
            sharded = sum(hasattr(weight, "placements") for weight in trainer.model.parameters())
            file = run.folder / f"layers{trainer.args.process_index}.json"
            file.write_text(json.dumps({"4-bit": four_bits, "sharded": sharded}))

        trainer.when_ready.append(note)


class _Rounded(Quantizer):
    def round_trip(self, weight, double_quant):
        return (weight * 8).round() / 8

    def mend(self, model, *, under_dora):
        for _, layer in quantizable_layers(model):
            layer.weight.data = self.round_trip(layer.weight.data, False)

    def stored_bytes(self, outputs, inputs, itemsize, double_quant):
        return outputs * inputs, 0


class Provider(Plugin):
    provides = (
        _Rounded("rounded", can_shard=False),
        ParallelLayout("halves", "each rank has a half", shards_weights=True, shards_optimizer=True, loads_on="host"),
    )


class CountActivations(Plugin):
    """What a forward pass over the first row keeps, beside what the plan says."""

    def attach(self, trainer, run):
        from tests.support.tracking import Tracking

        def count():
            for _ in range(2):  # the first is checkpointed, since nothing has been measured yet
                with Tracking() as tracking:
                    batch = trainer.data_collator([trainer.train_dataset[0]])
                    loss = trainer.compute_loss(trainer.model.train(), batch)
            assert loss.requires_grad
            sizes = sum(one.nbytes() for one in tracking.storages), run.plan.memory.value.activations
            (run.folder / f"activations{trainer.args.process_index}.json").write_text(json.dumps(sizes))
            trainer.take_metrics("train")

        trainer.when_ready.append(count)


class SignalsTheJob(Plugin):
    """Has SLURM do once what it does ahead of the time limit."""

    def attach(self, trainer, run):
        from transformers import TrainerCallback

        from recipes.training.checkpoint_timer import CheckpointTimer

        def has_arrived():
            (timer,) = (one for one in trainer.callback_handler.callbacks if isinstance(one, CheckpointTimer))
            return timer._request.is_requested

        class Signalling(TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                if args.process_index == 0 and state.global_step == 1:
                    subprocess.run(
                        ["scancel", "--signal=USR1", os.environ["SLURM_JOB_ID"]], check=False
                    )  # it may get it too
                    while not has_arrived():
                        time.sleep(0.05)

        trainer.add_callback(Signalling())


class DivergenceInTorch(Plugin):
    """Triton's interpreter cannot run TRL's kernel for it."""

    def attach(self, trainer, run):
        from trl.kernels import chunked_divergence

        chunked_divergence._use_triton = lambda device: False


class PositionsOnTheHost(Plugin):
    """Qwen makes a tensor of a list of a GPU's tensors, which the stand-in does not get to see."""

    def adapt_model(self, model, run):
        def on_the_host(usual, input_ids, **named):
            moved = {name: one if one is None else one.cpu() for name, one in named.items()}
            return tuple(one.to(input_ids.device) for one in usual(input_ids.cpu(), **moved))

        for module in (module for module in model.modules() if hasattr(type(module), "get_rope_index")):
            module.get_rope_index = functools.partial(on_the_host, module.get_rope_index)
        return model


class CountGraphs(Plugin):
    """Writes how many graphs `torch.compile` has made."""

    def attach(self, trainer, run):
        from torch._dynamo.utils import counters

        on(trainer, on_train_end=lambda _: (run.folder / "graphs").write_text(str(counters["stats"]["unique_graphs"])))


class CountPinning(Plugin):
    """Writes how many objects torch's loader has visited in search of tensors to pin."""

    def attach(self, trainer, run):
        from torch.utils.data._utils import pin_memory

        pin_memory.pin_memory = visit = mock.Mock(wraps=pin_memory.pin_memory)
        on(trainer, on_train_end=lambda _: (run.folder / "visits").write_text(str(visit.call_count)))


class CountPasses(Plugin):
    """Writes how many micro-batches went forward in training."""

    def attach(self, trainer, run):
        modes = []
        trainer.model.get_input_embeddings().register_forward_pre_hook(lambda module, _: modes.append(module.training))
        on(trainer, on_train_end=lambda _: (run.folder / "passes").write_text(str(modes.count(True))))


class WithDryRun(Plugin):
    def attach(self, trainer, run):
        trainer.has_dry_run = True  # as on a GPU


class SignalledWhileFailing(Plugin):
    """Rank 0 gets a launcher's SIGTERM at a bad moment: just before it calls one of the pipeline's functions."""

    def __init__(self, before):
        self._before = before

    def attach(self, trainer, run):
        from recipes.pipeline import ending

        usual = getattr(ending, self._before)

        def signalled(*arguments):
            signal.raise_signal(signal.SIGTERM)
            return usual(*arguments)

        if trainer.args.process_index == 0:
            setattr(ending, self._before, signalled)


class NoteReplyLoss(Plugin):
    """Writes the loss of the model in training on the held-out rows' own replies, before the steps and after them."""

    def attach(self, trainer, run):
        import torch

        from recipes.training.batches import padded_batch
        from recipes.training.logits import learnt_logits

        def note(moment):
            trainer.model.eval()
            logits, labels = [], []
            for row in run.data.held_out:
                with torch.no_grad():
                    ((row_logits, row_labels),) = learnt_logits(trainer.rank_state.running_model, padded_batch([row]))
                logits.append(row_logits)
                labels.append(row_labels)
            loss = torch.nn.functional.cross_entropy(torch.cat(logits), torch.cat(labels))
            if trainer.args.process_index == 0:
                (run.folder / f"reply_loss_{moment}").write_text(str(loss.item()))

        trainer.when_ready.append(lambda: note("before"))
        on(trainer, on_train_end=lambda _: note("after"))


class SignalsSubmitit(Plugin):
    """Once, sends the job's own process the signal that submitit has SLURM send, and waits for it to be passed on."""

    def attach(self, trainer, run):
        from recipes.training.checkpoint_timer import CheckpointTimer

        def act(state):
            if state.global_step == 1 and not Path("signalled").exists():
                Path("signalled").touch()
                os.kill(os.getppid(), signal.SIGUSR2)
                (timer,) = (one for one in trainer.callback_handler.callbacks if isinstance(one, CheckpointTimer))
                while not timer._request.is_requested:
                    time.sleep(0.05)

        on(trainer, on_step_begin=act)


class NoteFloatTypes(Plugin):
    """Writes the type of each tensor of floats that the loss is given."""

    def attach(self, trainer, run):
        compute_loss = trainer.compute_loss

        def noting(model, inputs, **options):
            types = {name: str(value.dtype) for name, value in inputs.items() if value.is_floating_point()}
            (run.folder / f"types{trainer.args.process_index}.json").write_text(json.dumps(types))
            return compute_loss(model, inputs, **options)

        trainer.compute_loss = noting
