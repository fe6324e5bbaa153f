"""Calls a program as a compiled graph does, so that its results may overwrite its inputs."""

from torch_fuser._library import native


def run_donating(program, written, tensors, scalars, donated, result_count):
    """Empties `tensors`, so that the call can hold the last reference to each."""
    count = len(written) + len(tensors)
    slots = [native.Slot(number) for number in range(count + result_count)]
    operands = [program, slots[: len(written)], slots[len(written) : count], scalars]
    results = [(count + number, None) for number in range(result_count)]
    step = native.Step.of_operator("fuser::run_", "", operands, {}, results, False, donated)
    inputs = written + tensors
    tensors.clear()
    return native.GraphRunner(count, [step], slots[count:]).run(inputs)
