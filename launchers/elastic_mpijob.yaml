# An elastic job for Kubeflow's MPI Operator. It has not been run.
#
# The image needs what mpijob.yaml lists. To resize the job, change the workers' replicas and apply
# this file again. The operator keeps discover_hosts.sh up to date with the pods that are running.
#
# A worker's pod may be deleted, drained or pre-empted, and the operator then makes a new one. But it
# fails the whole job if the kubelet evicts one from a node that is short of memory or disk. So the
# workers request all that they may use, which makes them the last to be evicted.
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
              args:
                - --host-discovery-script=/etc/mpi/discover_hosts.sh
                - --slots-per-host=1 # As slotsPerWorker. The script prints only names.
                - examples/elastic.py
    Worker:
      replicas: 4
      template:
        spec:
          terminationGracePeriodSeconds: 60
          containers:
            - name: worker
              image: *image
              # Kubernetes signals only sshd. This passes the notice on to the task, and gives
              # the job the time to commit.
              lifecycle:
                preStop:
                  exec:
                    command: [sh, -c, "pkill -TERM -f 'examples/elastic[.]py'; sleep 30"]
              resources:
                limits: &resources
                  nvidia.com/gpu: 1
                  cpu: 4
                  memory: 16Gi
                  ephemeral-storage: 20Gi
                requests: *resources
              volumeMounts:
                - name: shared-memory
                  mountPath: /dev/shm
          volumes:
            - name: shared-memory
              emptyDir:
                medium: Memory
                sizeLimit: 1Gi
