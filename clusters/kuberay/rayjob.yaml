# Needs KubeRay 1.6 or newer. Fill in each YOUR_ value; docs/clusters.md has the steps.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: scarabs-ctr
spec:
  entrypoint: >-
    python jobs/ctr.py data.train=s3://YOUR_BUCKET/clicks data.labels=click
    output_dir=s3://YOUR_BUCKET/runs/clicks cluster.workers=4
  backoffLimit: 3  # a new cluster continues the run from its last checkpoint
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:
      serviceType: ClusterIP  # the dashboard is reachable only inside the Kubernetes cluster, and with the token
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          serviceAccountName: YOUR_SERVICE_ACCOUNT  # may read and write your bucket
          containers:
            - name: head
              image: YOUR_REGISTRY/scarabs:0.3.0
              resources:
                limits: {cpu: "2", memory: 16Gi}
    workerGroupSpecs:
      - groupName: workers
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: YOUR_SERVICE_ACCOUNT
            containers:
              - name: worker
                image: YOUR_REGISTRY/scarabs:0.3.0
                resources:
                  limits: {cpu: "8", memory: 16Gi}
