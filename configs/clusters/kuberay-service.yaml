# A fleet on Kubernetes, with the KubeRay operator. This file has not been run there.
#   kubectl create secret generic stageline --from-file=keys=FILE    # one API key to a line
#   kubectl apply -f kuberay-service.yaml
# It needs an image with Stageline's gpu and serve extras. Clients call stageline-serve-svc:8000.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: stageline
spec:
  serveConfigV2: |
    applications:
      - name: llm
        import_path: stageline:build_app
        args:
          model: Qwen/Qwen3-8B
          device: cuda
          stages: 1
          api_key_file: /etc/stageline/keys
        deployments:
          - name: Replica
            autoscaling_config: { min_replicas: 2, max_replicas: 4, target_ongoing_requests: 32 }
  rayClusterConfig:
    rayVersion: 2.61.0
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: { num-cpus: "0" }
      template:
        spec:
          containers:
            - name: head
              image: registry.example.com/stageline:0.2.0
              env: # or a frozen replica would keep its GPU for drain_s
                - { name: RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS, value: "1" }
              resources:
                limits: { cpu: 2, memory: 8Gi }
              volumeMounts: &mounts
                - { name: keys, mountPath: /etc/stageline, readOnly: true }
          volumes: &volumes
            - name: keys
              secret: { secretName: stageline }
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: registry.example.com/stageline:0.2.0
                resources:
                  limits: { cpu: 4, memory: 32Gi, nvidia.com/gpu: 1 }
                volumeMounts: *mounts
            volumes: *volumes
