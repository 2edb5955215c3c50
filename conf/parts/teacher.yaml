# A mean teacher, which adds the KL divergence from a moving average of the weights on the replayed examples (Tarvainen
# and Valpola 2017).

teacher:
  _target_: mindgap.methods.teacher.MeanTeacher
  strength: 1  # The weight of the divergence, which is also multiplied by the square of the temperature.
  temperature: 2  # The temperature that softens both distributions.
  decay: 0.99  # The decay of the teacher's moving average.
