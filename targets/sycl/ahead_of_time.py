DEVICES = {"pvc": "intel_gpu_pvc", "bmg": "intel_gpu_bmg_g21"}
