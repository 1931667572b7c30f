# An elastic job for Kubeflow's MPI Operator. It has not been run.
#
# The image needs what mpijob.yaml lists. To resize the job, change the workers' replicas and apply
# this file again. The operator keeps discover_hosts.sh up to date with the pods that are running.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: graphsync-elastic
spec:
  slotsPerWorker: 1
  runPolicy:
    cleanPodPolicy: Running
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      template:
        spec: # Keep this pod off pre-emptible nodes.
          containers:
            - name: launcher
              image: &image registry.example.com/graphsync:latest
              command: [graphsync, run, --min-workers, "2", --max-workers, "8"]
              args: [--host-discovery-script, /etc/mpi/discover_hosts.sh, examples/elastic.py]
    Worker:
      replicas: 4
      template:
        spec:
          terminationGracePeriodSeconds: 60
          containers:
            - name: worker
              image: *image
              # Kubernetes signals only sshd. This passes the notice on to the worker, and gives
              # the job the time to commit.
              lifecycle:
                preStop:
                  exec:
                    command: [sh, -c, "pkill -TERM -f 'examples/elastic[.]py'; sleep 30"]
              resources:
                limits:
                  nvidia.com/gpu: 1
              volumeMounts:
                - name: shared-memory
                  mountPath: /dev/shm
          volumes:
            - name: shared-memory
              emptyDir:
                medium: Memory
                sizeLimit: 1Gi
