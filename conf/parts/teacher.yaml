teacher:
  _target_: mindgap.methods.teacher.MeanTeacher
  strength: 1
  temperature: 2
  decay: 0.99  # of the teacher's average
