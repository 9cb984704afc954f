# One run on 4 nodes of 8 GPUs: kubectl apply -f kubernetes.yaml. It needs Kubernetes 1.31 and no operator.
# Set the image, the volume claim and the variables. For a second run, replace dirgeo-run throughout.
apiVersion: v1
kind: Service
metadata:
  name: dirgeo-run
spec:
  # Gives each pod a DNS name, from the moment it starts.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: dirgeo-run
---
apiVersion: batch/v1
kind: Job
metadata:
  name: dirgeo-run
spec:
  completionMode: Indexed
  # These two and NODES below are the number of nodes.
  completions: 4
  parallelism: 4
  # Counts only pods that fail without a new checkpoint. One fault fails every pod, so this allows three.
  backoffLimit: 12
  podFailurePolicy:
    rules:
      - action: Ignore # evicted or preempted
        onPodConditions:
          - type: DisruptionTarget
            status: "True"
      - action: Ignore # saved and stopped
        onExitCodes:
          containerName: train
          operator: In
          values: [75]
  template:
    spec:
      subdomain: dirgeo-run
      restartPolicy: Never
      # Time for one step and one save.
      terminationGracePeriodSeconds: 600
      automountServiceAccountToken: false
      containers:
        - name: train
          image: registry.example.com/dirgeo:latest
          # Megatron's flags can follow the recipe.
          args:
            - /opt/dirgeo/examples/jobs/pod.sh
            - /opt/dirgeo/examples/recipes/2.7b.sh
          env:
            - { name: DATA_PATH, value: /shared/data/fineweb }
            - { name: OUTPUT_DIR, value: /shared/runs/dirgeo-run }
            - { name: SITE, value: value-full }
            - { name: SEED, value: "1337" }
            - { name: HF_HOME, value: /shared/huggingface }
            - { name: NODES, value: "4" }
            - { name: MASTER_ADDR, value: dirgeo-run-0.dirgeo-run }
            - name: GPUS_PER_NODE
              value: "8" # as in the limits below
          envFrom:
            # For HF_TOKEN and WANDB_API_KEY.
            - secretRef: { name: dirgeo, optional: true }
          resources:
            limits:
              nvidia.com/gpu: 8
          # For InfiniBand or RoCE, uncomment the next three lines, with your cluster's name for the resource.
          # Without them NCCL uses TCP between the nodes. IPC_LOCK lifts the limit on locked memory.
          #     rdma/rdma_shared_device_a: 1
          # securityContext:
          #   capabilities: { add: [IPC_LOCK] }
          volumeMounts:
            - { name: shared, mountPath: /shared }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - name: shared
          persistentVolumeClaim:
            claimName: dirgeo-shared # ReadWriteMany
        # NCCL and the data loader need more than a container's default 64 MiB.
        - name: shm
          emptyDir: { medium: Memory }
