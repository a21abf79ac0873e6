"""The Keras model, its encoders and trainer, the model file and the model card.

`network` is the one definition of the model. It and the modules that import it load TensorFlow, so code in
other packages reaches them through `factory`, which imports them at the first use.
"""
