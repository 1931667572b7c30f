"""TensorFlow's own RNN cells, both ways, with lengths that change and a state that is fed back."""

import batches
import tensorflow.compat.v1 as tf

tf.get_variable_scope().set_initializer(tf.random_uniform_initializer(-0.5, 0.5, seed=1))
x, lengths = tf.placeholder(tf.float32, [None, None, 4]), tf.placeholder(tf.int32, [None])
cells = tf.nn.rnn_cell.GRUCell(3), tf.nn.rnn_cell.LSTMCell(3)
start = cells[0].zero_state(tf.shape(x)[0], tf.float32)
outputs, (state, _) = tf.nn.bidirectional_dynamic_rnn(*cells, x, lengths, start, dtype=tf.float32)
loss = tf.reduce_sum(tf.square(tf.concat(outputs, 2) - 1)) / tf.to_float(tf.reduce_sum(lengths))
train_op = tf.train.GradientDescentOptimizer(0.1).minimize(loss)

with tf.Session() as sess:
    sess.run(tf.global_variables_initializer())
    carried = {}
    for i in range(batches.STEPS):
        feed = {x: batches.floats(i, 2 + i, 4), lengths: batches.ids(i, 2 + i) + 1, **carried}
        value, carried[start], _ = sess.run([loss, state, train_op], feed)
        print("loss:", value)
    tf.train.Saver().save(sess, batches.model_path())
