# A batch job on Kubernetes, with the KubeRay operator: kubectl apply -f kuberay-job.yaml
# It needs an image with Stageline and ray[default] installed, and a volume that holds the input.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: stageline-batch
spec:
  entrypoint: >-
    stageline batch Qwen/Qwen3-32B /data/in.jsonl /data/out.jsonl
    --address auto --device cuda --stages 2 --wait-s 900
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    headGroupSpec:
      rayStartParams: { num-cpus: "0" }
      template:
        spec:
          containers:
            - name: head
              image: registry.example.com/stageline:0.2.0
              resources:
                limits: { cpu: 2, memory: 8Gi }
              volumeMounts:
                - { name: data, mountPath: /data }
          volumes:
            - name: data
              persistentVolumeClaim: { claimName: stageline-data }
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: registry.example.com/stageline:0.2.0
                resources:
                  limits: { cpu: 4, memory: 16Gi, nvidia.com/gpu: 1 }
