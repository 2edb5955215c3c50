distillation: 0.3
