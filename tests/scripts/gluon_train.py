"""An ordinary Gluon loop: CONTEXTS BATCH_FOR_EACH [VIEWS]."""

import sys

import mxnet as mx
from mxnet import autograd, gluon

contexts = [mx.cpu(number) for number in range(int(sys.argv[1]))]
batch = int(sys.argv[2]) * len(contexts)
views = int(sys.argv[3]) if sys.argv[3:] else 1
net = gluon.nn.HybridSequential()
net.add(gluon.nn.Dense(16, activation="relu"), gluon.nn.Dense(3))
net.initialize(ctx=contexts)
net.hybridize()
trainer = gluon.Trainer(net.collect_params(), "adam", kvstore="device")
loss = gluon.loss.SoftmaxCrossEntropyLoss()
features = mx.nd.random.normal(shape=(4 * batch, 12))
loader = gluon.data.DataLoader(gluon.data.ArrayDataset(features, features[:, :3].argmax(1)), batch)
while True:
    for pair in loader:
        shares = zip(*(gluon.utils.split_and_load(part, contexts) for part in pair), strict=True)
        with autograd.record():
            losses = [loss(net(inputs), labels) for inputs, labels in shares for _ in range(views)]
        autograd.backward(losses)
        trainer.step(batch)
    net(features).wait_to_read()
