"""Seeded random graphs, made of the constructs that exact rewrites most often get wrong."""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf2
import tensorflow.compat.v1 as tf

from support.graphs import graph_of

WIDTH = 4
_MATRIX = tf.TensorShape([None, None])


@dataclass
class RandomGraph:
    graph: tf.GraphDef
    inputs: list[str]
    outputs: list[str]
    samples: list[dict]
    """Feeds that take both sides of each flag. The last one makes every Assert fail."""


def random_graph(seed):
    rng = np.random.default_rng(seed)
    batch = None if rng.random() < 0.5 else 2
    builder = _Builder(rng)
    graph = graph_of(builder.build, (batch, WIDTH), v1_control_flow=rng.random() < 0.6)
    samples = []
    for p, q, ok in [(True, False, True), (False, True, True), (True, True, False)]:
        rows = batch or int(rng.integers(1, 4))
        tensors = ["x", *builder.fed]
        sample = {name: rng.normal(size=(rows, WIDTH)).astype("float32") for name in tensors}
        samples.append(sample | {"p": p, "q": q, "ok": ok or bool(builder.fed)})
    return RandomGraph(graph, list(samples[0]), builder.outputs, samples)


class _Builder:
    """Every tensor in a pool is float32, has the shape of `x`, and is of moderate size."""

    def __init__(self, rng):
        self.rng, self.depth = rng, 0
        self.fed, self.outputs, self.shared, self.last_access = [], [], {}, None
        self.has_state = rng.random() < 0.2

    def build(self, x):
        self.p, self.q, self.ok = (tf.placeholder(tf.bool, (), name) for name in ("p", "q", "ok"))
        self.flags = [self.p, self.q, tf.constant(True), tf.constant(False)]
        self.shared = {shape: self.array(*shape) for shape in [(WIDTH, WIDTH), (1, 1, 2, 2)]}
        self.shared = {shape: tf.constant(array) for shape, array in self.shared.items()}
        pool = self.grow([x], self.rng.integers(3, 9))
        if self.chance(0.1) and not self.has_state:
            inner = tf.tanh(self.pick(pool), name="inner")
            self.fed.append("inner")
            pool = self.grow([*pool, inner], 3)
        self.outputs = ["y"]
        tf.add(pool[-1], self.pick(pool), name="y")
        if self.chance(0.4) and (extra := self.pick(pool)).op.name not in ("x", *self.fed):
            self.outputs.append(extra.name)

    def chance(self, probability):
        return self.rng.random() < probability

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def array(self, *shape):
        return self.rng.normal(0, 0.5, shape).astype("float32")

    def grow(self, pool, steps):
        pool = list(pool)
        kinds = [self.dense, self.elementwise, self.copy, self.waiting, self.neutral, self.pair]
        kinds += [self.twins, self.by_shape, self.normalized, self.split, self.checked]
        if self.depth < 2:
            kinds += [self.cond, self.cond, self.loop, self.call, self.case]
        if self.has_state and not self.depth:
            kinds += [self.stored] * 4
        for _ in range(steps):
            latest = pool[-1] if self.chance(0.7) else self.pick(pool)
            pool.append(self.pick(kinds)(latest, pool))
        return pool

    def nested(self, pool):
        self.depth += 1
        try:
            return self.grow(pool, self.rng.integers(0, 3))[-1]
        finally:
            self.depth -= 1

    def constant(self, *shape):
        """A constant, or an expression that folds to one."""
        if shape in self.shared and self.chance(0.5):
            value = self.shared[shape]
        else:
            value = tf.constant(self.array(*shape) if self.chance(0.8) else np.ones(shape, "f") / 2)
        spellings = [
            lambda c: c,
            tf.identity,
            tf.tanh,
            lambda c: c * 0.5 + 0.25,
            lambda c: tf.reshape(tf.transpose(c), shape),
            lambda c: tf.concat(tf.split(c, 2, -1)[::-1], -1),
            lambda c: tf.cast(tf.cast(c, tf.float64), tf.float32),
            lambda c: tf.fill(tf.raw_ops.Shape(input=c), 0.25) - c,
        ]
        for _ in range(self.rng.integers(0, 3)):
            value = self.pick(spellings)(value)
        return value

    def flag(self):
        flag = self.pick(self.flags)
        spellings = [lambda: flag, lambda: tf.identity(flag), lambda: tf.logical_not(flag)]
        return self.pick(spellings)()

    def dense(self, x, pool):
        product = tf.matmul(x, self.constant(WIDTH, WIDTH), transpose_b=self.chance(0.3))
        return tf.tanh(tf.nn.bias_add(product, self.constant(WIDTH)))

    def elementwise(self, x, pool):
        other = self.pick(pool) if self.chance(0.6) else self.constant(WIDTH)
        return tf.sin(self.pick([tf.add, tf.subtract, tf.multiply, tf.maximum])(x, other))

    def copy(self, x, pool):
        return self.pick(
            [
                lambda: tf.identity(tf.identity(x)),
                lambda: tf.stop_gradient(x),
                lambda: tf.debugging.check_numerics(x, "finite"),
                lambda: tf.identity_n([self.pick(pool), x, self.constant(WIDTH)])[1],
                lambda: tf.raw_ops.Snapshot(input=x),
            ]
        )()

    def waiting(self, x, pool):
        before = [tf.identity(self.pick(pool)), tf.identity(self.constant(WIDTH))]
        with tf.control_dependencies([tf.group(before)] if self.chance(0.5) else before):
            return self.pick([self.copy, self.dense, self.neutral, self.pair])(x, pool)

    def checked(self, x, pool):
        with tf.control_dependencies([tf.raw_ops.Assert(condition=self.ok, data=[self.ok])]):
            one = tf.constant(1.0)
            guarded = [lambda: tf.identity(x), lambda: x * one, lambda: x + tf.sqrt(one)]
            if self.chance(0.5):
                return self.pick(guarded)()
        return self.pick(guarded[1:])()

    def neutral(self, x, pool):
        shape = self.pick([(), (1,), (WIDTH,), (1, WIDTH)])
        zeros, ones = (tf.constant(np.full(shape, number, "float32")) for number in (0, 1))
        return self.pick(
            [
                lambda: x + zeros,
                lambda: ones * x,
                lambda: x / ones,
                lambda: zeros - x,
                lambda: tf.negative(tf.negative(x)),
                lambda: (x * tf.ones([2, 1, 1]))[1],
                lambda: x[:, :1] * tf.ones([WIDTH]),
                lambda: tf.where(self.flag(), x, self.pick(pool)),
                lambda: tf.where_v2(self.flag(), x[:, :1], self.pick(pool)),
            ]
        )()

    def pair(self, x, pool):
        cube = tf.reshape(x, [-1, 2, 2])
        return self.pick(
            [
                lambda: tf.transpose(tf.transpose(x, [1, 0]), [1, 0]),
                lambda: tf.reshape(tf.expand_dims(cube, 1), [-1, WIDTH]),
                lambda: tf.cast(tf.cast(x, tf.float64), tf.float32),
                lambda: tf.reshape(
                    tf.transpose(tf.transpose(cube, [1, 2, 0]), [2, 1, 0]), [-1, WIDTH]
                ),
            ]
        )()

    def twins(self, x, pool):
        other, bias = self.pick(pool), self.array(WIDTH)
        first, second = tf.tanh(x * other + bias), tf.tanh(other * x + bias)
        return first * second + tf.nn.leaky_relu(first, 0.1) - tf.nn.leaky_relu(second, 0.3)

    def by_shape(self, x, pool):
        shape = self.pick([tf.raw_ops.Shape(input=x), tf.shape_n([self.pick(pool), x])[1]])
        rows, columns = (tf.cast(shape[axis], tf.float32) for axis in (0, 1))
        scale = tf.cast(tf.raw_ops.Size(input=x) + tf.raw_ops.Rank(input=x), tf.float32)
        flat = tf.reshape(x, [-1]) * self.pick([rows, columns, rows / scale]) / 4
        return tf.reshape(flat, [shape[0], shape[1]])

    def split(self, x, pool):
        left, right = tf.split(x, 2, 1)
        return tf.concat([tf.identity(right), tf.split(x, 2, 1)[0] * left / 2], 1)

    def normalized(self, x, pool):
        image = tf.reshape(x, [-1, 2, 1, 2])
        if self.chance(0.5):
            raw = tf.nn.conv2d(image, self.constant(1, 1, 2, 2), 1, "SAME")
        else:
            raw = tf.nn.depthwise_conv2d_native(image, self.array(2, 1, 2, 1), [1] * 4, "SAME")
        raw = tf.nn.bias_add(raw, self.constant(2)) if self.chance(0.3) else raw
        scale, offset, mean = (self.constant(2) for _ in range(3))
        variance = tf.constant(np.abs(self.array(2)) + 0.5)
        if self.chance(0.5):
            normal = tf.nn.fused_batch_norm(raw, scale, offset, mean, variance, is_training=False)
        else:
            normal = [tf.nn.batch_normalization(raw, mean, variance, offset, scale, 1e-3)]
        return tf.tanh(tf.reshape(normal[0] + raw if self.chance(0.2) else normal[0], [-1, WIDTH]))

    def cond(self, x, pool):
        def branch():
            result = self.nested([*pool, x])
            return result, tf.constant(self.array(WIDTH)) if self.chance(0.5) else self.constant(4)

        result, offset = tf.cond(self.flag(), branch, branch)
        return result + offset if self.chance(0.5) else result

    def case(self, x, pool):
        index = self.pick([tf.cast(self.flag(), tf.int32), tf.constant(self.pick([-1, 1, 7]))])
        return tf.switch_case(index, [lambda: self.nested([*pool, x])] * 3)

    def loop(self, x, pool):
        turns = int(self.rng.integers(0, 3))
        return tf.while_loop(
            lambda i, _: i < turns,
            lambda i, state: (i + 1, self.nested([*pool, state])),
            (0, x),
            (tf.TensorShape(()), _MATRIX),
        )[1]

    def call(self, x, pool):
        function = tf2.function(lambda t: self.nested([*pool, t]), autograph=False)
        traced = function.get_concrete_function(tf.TensorSpec(_MATRIX))
        return traced(traced(x)) if self.chance(0.3) else traced(x)

    def stored(self, x, pool):
        """Swap `x` with a variable's value. Only control edges order the reads and writes."""
        with tf.control_dependencies(self.last_access):
            if self.last_access is None:
                self.handle = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[None, WIDTH])
                first = tf.raw_ops.AssignVariableOp(resource=self.handle, value=pool[0])
            else:
                first = tf.no_op()
        with tf.control_dependencies([first]):
            old = tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=tf.float32)
        with tf.control_dependencies([tf.identity(old)]):
            write = tf.raw_ops.AssignVariableOp(resource=self.handle, value=x)
        self.last_access = [tf.group(write)]
        with tf.control_dependencies(self.last_access):
            new = tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=tf.float32)
        self.last_access = [new]
        return old * 0.5 + new * 0.25
