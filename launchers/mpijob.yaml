# A job for Kubeflow's MPI Operator: kubectl apply -f launchers/mpijob.yaml
#
# Replace the image with one that has graphsync, Open MPI, sshd and your script.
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
