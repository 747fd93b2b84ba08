"""A drawn case as a call: its arrays, in NaN and guard values, and what its outputs must be."""

from math import prod

import numpy as np

import gemmgen
from gemmgen import COLUMN, PROBLEM, ROW, Pointers
from gemmgen.arrays.numpy_library import NUMPY_DTYPES
from tests.support.drawn import oracle
from tests.support.drawn.cases import EACH
from tests.support.places import Host, rounded, unset
from tests.support.quantized import NIBBLES, QuantizedOutput, drawn_parts, quantized, values_of


class _TakenOutput:
    """Rows that no entry picks must stay as they were."""

    def __init__(self, place, stored, index):
        self._stored, self._index, self.reset = stored, index, stored.reset
        self._rows = np.zeros(len(index), int)  # Of the result, for each of those stored.
        self._rows[index[index >= 0]] = np.flatnonzero(index >= 0)
        self.array = gemmgen.take(stored.array, place.put(index.astype(np.int32)))

    @property
    def initial(self):
        return self._stored.initial[self._index]

    def check(self, expected):
        self._stored.check(self._scattered(expected))

    def check_near(self, expected, error):
        self._stored.check_near(self._scattered(expected), error[self._rows])

    def _scattered(self, values):
        whole, spared = values[self._rows], np.setdiff1d(range(len(values)), self._index)
        if len(spared):
            whole[spared] = self._stored.initial[spared]
        return whole


class DrawnCall:
    def __init__(self, place, case, sizes):
        self._place, self._case, self._count = place, case, prod(sizes.batch)
        self._type = dict(zip("abcd", (*case.types, case.types[2]), strict=True))
        self._type["c"] = "float32" if case.output_block else self._type["c"]
        self._quantized, self._parts = {x.name: x for x in case.quantized}, {}
        wide = case.types[2] if "complex" in case.types[2] else case.types[0]
        self._type["sums"] = {"wide": wide, "int": "int32"}.get(self._kind(), "float32")
        self._width = 2 if case.gate else 1
        self._outputs, self._answers, self._sources, self.options = [], [], {}, {}
        has_axes = case.mode == "strided" and not case.cutter
        self._batch = sizes.batch if has_axes else (self._count,)
        self._reduction = case.reduction if self._count else None
        self._alphas = self._scalars("alpha", case.alpha)
        self._betas = self._scalars("beta", case.beta)
        if case.scaled:
            self._alphas = self._alphas * self._scalars("scale_a", EACH, "float32")
        self._add_epilogue()
        build = getattr(self, "_" + case.mode.partition("-")[0])
        self.function, self.arrays = build(*self._in_whole_bytes(sizes[1:]))

    def run_and_check(self, **more):
        for stored, _, _ in self._outputs:
            stored.reset()
        results = self.function(*self.arrays, **self.options, **more)
        if self._reduction:
            self._check_reduced(results[1])
        for stored, expected, error in self._outputs:
            if self._case.is_exact:
                stored.check(expected)
            else:
                stored.check_near(expected, error)

    @property
    def is_empty(self):
        return not any(expected.size for _, expected, _ in self._outputs)

    def _strided(self, m, n, k):
        batch, case = self._batch, self._case
        segments = self._segments()
        products = (segments[-1].stop + 1,) if segments else batch
        own = {x: (*batch[:-1], 1) if x == case.broadcast else products for x in "ab"}
        a, b = self._values("a", *own["a"], m, k), self._values("b", *own["b"], k, n * self._width)
        c, d, expected, error = self._result(*batch, m, n)
        bias = self._bias(*batch, 1, n * self._width)
        left, right = (np.broadcast_to(x, products + x.shape[-2:]) for x in (a, b))
        counts = np.full(self._count, m)
        if case.cutter == "counts":
            counts, expected[...] = self._place.random.integers(0, m + 1, batch), d.initial
            self.options["counts"] = self._place.put(counts)
        for number, at in enumerate(np.ndindex(batch)):
            members, rows = (
                segments[number] if segments else (*at, None),
                (*at, slice(counts[number])),
            )
            x, y = oracle.joined(left[members], right[members], m, n * self._width)
            answer = self._answer(number, x[rows[-1]], y, c[rows], bias[at])
            expected[rows], error[rows] = answer
        self._set(out=d.array, bias=self._place.input(bias, self._type["sums"]))
        return gemmgen.gemm, (self._input("a", a), self._input("b", b), self._addend(c, d))

    def _array(self, m, n, k):
        return gemmgen.gemm_array, self._listed([(m, n, k)] * self._count)

    def _grouped(self, *largest):
        random = self._place.random
        step = random.choice([1, 8])
        others = random.integers(0, np.array(largest) // step + 1, (self._count, 3)) * step
        sizes = [largest, *map(self._in_whole_bytes, others.tolist())][: self._count]
        a, *rest = self._listed(sizes)
        if self._case.has_device_sizes and sizes:
            self._kept_alive, a = a, self._with_device_sizes(a)
        return gemmgen.gemm_grouped, (a, *rest)

    def _listed(self, sizes):
        rows, factors, segments = [], ([], []), self._segments()
        for number, (m, n, k) in enumerate(sizes):
            members = segments[number].stop - segments[number].start if segments else 1
            differs = self._case.mode == "grouped"
            depths = [k - 2 * differs * min(i, k // 2) for i in range(members)]
            left = [self._values("a", m, x) for x in depths]
            right = [self._values("b", x, n * self._width) for x in depths]
            a, b = oracle.joined(left, right, m, n * self._width)
            (c, d, expected, error), bias = self._result(m, n), self._bias(n * self._width)
            expected[...], error[...] = self._answer(number, a, b, c, bias)
            for name, arrays, values in zip("ab", factors, (left, right), strict=True):
                arrays += [self._input(name, x) for x in values]
            rows.append((self._addend(c, d), d.array, self._place.input(bias, self._type["sums"])))
        c, d, bias = ([row[i] for row in rows] for i in range(3))
        self._set(out=d, bias=bias)
        return *factors, None if self._case.beta is None else c

    def _segments(self):
        """Each one's products. The first has some, and another may have many."""
        if self._case.cutter != "segments" or not self._count:
            return []
        lengths = self._place.random.choice([0, 0, 1, 1, 2, 2, 3, 9], self._count)
        lengths[0] += 1
        self.options["segments"] = self._place.put(ends := lengths.cumsum())
        return [*map(slice, ends - lengths, ends)]

    def _check_reduced(self, reduced):
        (function, axis), get = self._reduction, self._place.get
        if axis is None:
            every = np.concatenate([x.ravel() for x, _ in self._answers])
            oracle.check_reduced(get(reduced), every, function, axis)
            return
        is_cut = self._case.mode == "ragged-" + "nm"[axis]
        each = [*map(get, reduced)] if isinstance(reduced, list) else get(reduced)
        for number, (x, corner) in enumerate(self._answers):
            if is_cut:
                own = each[corner[axis + 1] :]
            else:
                own = each[np.unravel_index(number, self._batch) if self._batch[1:] else number]
            oracle.check_reduced(own[: x.shape[axis + 1]], x, function, axis)

    def _with_device_sizes(self, matrices):
        """A size that is too large yields to the other operands', and a negative one is 0."""
        place, shapes = self._place, np.array([x.shape for x in matrices])
        if self._case.is_unruly and place.architecture != "cpu":
            shapes[::3] += 2**31 - 1 - shapes.max()
            shapes[1::3, 0] = -5
            for stored, expected, _ in self._outputs[1::3]:
                expected[...] = stored.initial
        strides = np.array([place.strides(x) for x in matrices]).T
        columns = [1 if (x == 1).all() else place.put(x) for x in strides]
        addresses = np.array([place.address(x) for x in matrices])
        pitches = strides[(strides != 1).any(axis=1)] * matrices[0].itemsize
        is_aligned = not (addresses % 16).any() and not (pitches % 16).any()
        shape = tuple(place.put(x.astype(np.int32)) for x in shapes.T)
        promise = {"alignment": 16} if is_aligned else {}
        return Pointers(place.put(addresses), self._type["a"], shape, tuple(columns), **promise)

    def _ragged(self, m, n, k):
        case, count, split = self._case, self._count, self._case.mode[-1]
        groups = {x: (count,) * (split == axis) for x, axis in zip("abd", "nmk", strict=True)}
        wide, total = n * self._width, {"m": m, "n": n, "k": k}[split]
        a, b = self._values("a", *groups["a"], m, k), self._values("b", *groups["b"], k, wide)
        (c, d, expected, error), bias = self._result(*groups["d"], m, n), self._bias(wide)
        given = self._place.random.integers(0, total + 1, count)
        given = given * 3 // 2 - total // 4 if case.is_unruly else np.sort(given)
        ends = [0, *np.maximum.accumulate(given.clip(0, total))]
        # Only a card's offsets may be wrong.
        given = np.array(ends[1:]) if self._place.architecture == "cpu" else given
        expected[...] = 0 if case.beta is None or case.gate else c
        for number in range(count):
            cut = dict.fromkeys("mnk", slice(0, None)) | {split: slice(*ends[number : number + 2])}
            left, right, at = (
                (*(number for _ in groups[x]), cut[rows], cut[columns])
                for x, (rows, columns) in zip("abd", ("mk", "kn", "mn"), strict=True)
            )
            corner = cut["m"].start, cut["n"].start
            answer = self._answer(number, a[left], b[right], c[at], bias[cut["n"]], corner)
            expected[at], error[at] = answer
        for values, axes, name in ((a, "mk", "a"), (b, "kn", "b")):
            if split in axes:
                np.moveaxis(values, axes.index(split), 0)[ends[-1] :] = unset(self._type[name])
        self._set(out=d.array, bias=self._place.input(bias, self._type["sums"]))
        offsets = self._place.put(given.astype(np.int32 if total % 2 else np.int64))
        arrays = self._input("a", a), self._input("b", b), offsets, self._addend(c, d)
        return gemmgen.gemm_ragged, arrays

    def _in_whole_bytes(self, sizes):
        """m, n and k, even where 4-bit codes are packed. A gate's halves may still be odd."""
        packed = [
            {"a": "km", "b": "nk"}[x.name][x.is_turned]
            for x in self._case.quantized
            if x.form.element in NIBBLES
        ]
        paired = (x in packed and not (x == "n" and self._case.gate) for x in "mnk")
        return [x + x % 2 * is_paired for x, is_paired in zip(sizes, paired, strict=True)]

    def _kind(self):
        factors, _, output = self._case.types
        return "int" if output == "int32" else "wide" if NUMPY_DTYPES[factors].itemsize > 2 else ""

    def _scalars(self, name, drawn, dtype=None):
        if drawn != EACH:
            self.options[name] = drawn
            return np.full(self._count, drawn or 0)
        values = self._place.random.choice([-2, 0, 1, 2], self._count)
        self.options[name] = self._place.input(
            values.reshape(self._batch), dtype or self._type["sums"]
        )
        return values

    def _add_epilogue(self):
        case = self._case
        self.options |= {f"conj_{name}": True for name in case.conjugated}
        self.options |= {"compute": case.compute, "gate": case.gate} | {
            "positions": {"epilogue": oracle.by_position, "extras": (ROW, COLUMN, PROBLEM)},
            "gated": {"epilogue": oracle.gated},
        }.get(case.epilogue, {"activation": case.epilogue})
        if self._reduction:
            plain = self.options.get("epilogue")
            self.options["epilogue"] = oracle.with_reduction(plain, *self._reduction)

    def _set(self, out, bias):
        out = (out, None) if self._reduction else out
        self.options |= {"out": out, "bias": bias if self._case.bias else None}

    def _values(self, name, *shape):
        if name not in [*self._case.taken] or (name == "c" and self._case.in_place):
            return self._stored_values(name, *shape)
        source = self._stored_values(name, shape[0] // 4 * 2 + 2, *shape[1:])
        index = self._place.random.integers(-1, len(source), shape[0])
        values = source[index]
        values[index < 0] = 0
        self._sources[id(values)] = source, index
        return values

    def _stored_values(self, name, *shape):
        """What a scalar of 0 tells a kernel to ignore is NaN."""
        dtype, random = self._type[name], self._place.random
        if own := self._quantized.get(name):
            stored = (*shape[:-2], shape[-1], shape[-2]) if own.is_turned else shape
            parts = drawn_parts(self._place, own.form, stored)
            values = values_of(own.form, *parts)
            values = values.mT if own.is_turned else values
            self._parts[id(values)] = parts
            return values
        values = self._place.numbers(dtype, *shape)
        if not self._case.is_exact:
            values = rounded(values * random.normal(0, 1 / 8, shape), NUMPY_DTYPES[dtype]).astype(
                values.dtype
            )
        if {"a": self._case.alpha, "c": self._case.beta}.get(name) == 0:
            values[...] = unset(dtype)
        return values

    def _bias(self, *shape):
        return self._values("sums", *shape) * self._case.bias

    def _result(self, *shape):
        """C's values, the output, and room for its expected values and their bounds."""
        c = self._values("c", *shape[:-1], shape[-1] * self._width)
        initial = c if self._case.in_place else None
        dtype, layout = self._type["d"], self._layout("d", shape)
        is_taken, block = "d" in self._case.taken and shape[0], self._case.output_block
        index = self._place.random.permutation(shape[0])
        if block:
            d = QuantizedOutput(self._place, shape, block, dtype, **layout)
        else:
            initial = initial[index.argsort()] if is_taken and initial is not None else initial
            d = self._place.output(shape, dtype, initial, **layout)
        if is_taken:
            index[1::5] = index[1::5] if block or self._case.in_place else -1
            d = _TakenOutput(self._place, d, index)
        self._outputs.append((d, np.zeros(shape, c.dtype), np.zeros(shape)))
        return c, *self._outputs[-1]

    def _answer(self, number, a, b, c, bias, corner=(0, 0)):
        scalars = self._alphas[number], self._betas[number]
        x, error = oracle.answer(
            self._case, oracle.Problem(number, a, b, c, *scalars, bias, corner)
        )
        self._answers.append((x, corner))
        return x, error

    def _addend(self, c, d):
        if self._case.beta is None:
            return None
        return d.array if self._case.in_place else self._input("c", c)

    def _input(self, name, values):
        if name in self._case.taken and id(values) in self._sources:
            source, index = self._sources.pop(id(values))
            return gemmgen.take(self._input(name, source), self._place.put(index))
        if not (own := self._quantized.get(name)):
            return self._place.input(values, self._type[name], **self._layout(name, values.shape))
        codes, scales, zeros = self._parts.pop(id(values))
        *outer, inner = codes.shape
        layout = self._layout(name, (*outer, inner // (1 + (own.form.element in NIBBLES))))
        of_scales = self._layout("c", scales.shape)
        made, _ = quantized(self._place, own.form, codes, scales, zeros, of_scales, **layout)
        return made.mT if own.is_turned else made

    def _layout(self, name, shape):
        layout = self._case.layouts[name]
        *batch, outer, inner = range(len(shape))
        order = [outer, inner] if layout.transposed else [inner, outer]
        first = {"batch-last": 0, "interleaved": 1}.get(layout.oddity, 2)
        order[first:first] = reversed(batch)
        strides, step = [0] * len(shape), 2 if layout.oddity == "stepped" else 1
        for axis in order:
            strides[axis], step = step, step * max(shape[axis], 1)
            if axis == order[0]:
                step = {"none": step, "aligned": (step | 15) + 1, "odd": step + 1 | 1}[
                    layout.padding
                ]
        # PyTorch has no negative strides.
        if layout.oddity == "reversed" and isinstance(self._place, Host):
            strides[order[1]] *= -1
        return {"strides": tuple(strides), "shift": layout.shift}
