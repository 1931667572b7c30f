# A job for Kubeflow's MPI Operator: kubectl apply -f launchers/mpijob.yaml
#
# Replace the image with one that has graphsync, Open MPI and your script, at the same paths in the
# launcher and the workers. mpirun reaches the workers by ssh, so the image also needs:
#   - an ssh client and sshd, and the folder /var/run/sshd;
#   - "StrictHostKeyChecking no" in /etc/ssh/ssh_config, as the pods' host keys are new;
#   - "StrictModes no" in /etc/ssh/sshd_config, as the operator mounts the keys in /root/.ssh.
#
# For a Horovod script, add --as-horovod to the command.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: graphsync-mnist
spec:
  slotsPerWorker: 2
  launcherCreationPolicy: WaitForWorkersReady
  runPolicy:
    cleanPodPolicy: Running
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      template:
        spec:
          containers:
            - name: launcher
              image: &image registry.example.com/graphsync:latest
              command: [graphsync, run, --hostfile, /etc/mpi/hostfile, examples/train.py]
    Worker:
      replicas: 2
      template:
        spec:
          containers:
            - name: worker
              image: *image
              resources:
                limits:
                  nvidia.com/gpu: 2
              volumeMounts:
                - name: shared-memory
                  mountPath: /dev/shm
          volumes:
            # graphsync, MPI and NCCL all use it, and a container's own has only 64 MB.
            - name: shared-memory
              emptyDir:
                medium: Memory
                sizeLimit: 1Gi
