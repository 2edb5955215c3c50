_target_: mindgap.models.networks.MLP
hidden: [400, 400]
