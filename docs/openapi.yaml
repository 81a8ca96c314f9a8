openapi: 3.0.3
info:
  title: gpuprov sandbox API
  version: "1"
  description: >-
    Served by each node's agent on the Unix socket api.sock. The caller's role comes from the
    socket's peer credentials. Any call may have the param `role`, which can only lower it.
    sandbox-api.md explains the calls.
servers:
  - url: http://localhost
paths:
  /v1/node:
    get:
      operationId: node
      x-call: node
      summary: What the node has, and has free
      responses:
        "200":
          description: Success
          content: {application/json: {schema: {$ref: "#/components/schemas/Node"}}}
        default: {$ref: "#/components/responses/Refusal"}
    post:
      operationId: node_check
      x-call: node
      summary: The same, checking that a runtime and settings could run here
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/NodeQuestion"}}}
      responses:
        "200":
          description: Success
          content: {application/json: {schema: {$ref: "#/components/schemas/Node"}}}
        default: {$ref: "#/components/responses/Refusal"}
  /v1/templates:
    get:
      operationId: template_list
      x-call: template_list
      summary: List templates
      responses:
        "200":
          description: Success
          content: {application/json: {schema: {$ref: "#/components/schemas/TemplateList"}}}
        default: {$ref: "#/components/responses/Refusal"}
  /v1/templates/{name}:
    parameters:
      - $ref: "#/components/parameters/name"
    put:
      operationId: template_put
      x-call: template_put
      summary: Make or change a template
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/TemplateRequest"}}}
      responses:
        "200":
          description: Success
          content: {application/json: {schema: {$ref: "#/components/schemas/Template"}}}
        default: {$ref: "#/components/responses/Refusal"}
    delete:
      operationId: template_delete
      x-call: template_delete
      summary: Delete a template
      parameters:
        - $ref: "#/components/parameters/force"
      responses:
        "200":
          description: Success
          content: {application/json: {schema: {$ref: "#/components/schemas/Empty"}}}
        default: {$ref: "#/components/responses/Refusal"}
  /v1/sandboxes:
    get:
      operationId: list
      x-call: list
      summary: List sandboxes
      parameters:
        - $ref: "#/components/parameters/template"
        - $ref: "#/components/parameters/clones"
      responses:
        "200":
          description: Success
          content: {application/json: {schema: {$ref: "#/components/schemas/SandboxList"}}}
        default: {$ref: "#/components/responses/Refusal"}
    post:
      operationId: create
      x-call: create
      summary: Make a sandbox, and wait until it runs
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/CreateRequest"}}}
      responses:
        "200":
          description: Success
          content: {application/json: {schema: {$ref: "#/components/schemas/Sandbox"}}}
        default: {$ref: "#/components/responses/Refusal"}
  /v1/run:
    post:
      operationId: run
      x-call: run
      summary: Run a command in a new sandbox, and delete that
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/RunRequest"}}}
      responses:
        "200": {$ref: "#/components/responses/Command"}
        default: {$ref: "#/components/responses/Refusal"}
  /v1/stop:
    post:
      operationId: stop_many
      x-call: stop
      summary: Stop several sandboxes
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Selection"}}}
      responses:
        "200":
          description: Success
          content: {application/json: {schema: {$ref: "#/components/schemas/Ids"}}}
        default: {$ref: "#/components/responses/Refusal"}
  /v1/delete:
    post:
      operationId: delete_many
      x-call: delete
      summary: Delete several sandboxes
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Selection"}}}
      responses:
        "200":
          description: Success
          content: {application/json: {schema: {$ref: "#/components/schemas/Ids"}}}
        default: {$ref: "#/components/responses/Refusal"}
  /v1/sandboxes/{id}:
    parameters:
      - $ref: "#/components/parameters/id"
    get:
      operationId: get
      x-call: get
      summary: Describe a sandbox
      responses:
        "200":
          description: Success
          content: {application/json: {schema: {$ref: "#/components/schemas/Sandbox"}}}
        default: {$ref: "#/components/responses/Refusal"}
    delete:
      operationId: delete
      x-call: delete
      summary: Delete a sandbox; an absent one is success
      parameters:
        - $ref: "#/components/parameters/blocking"
        - $ref: "#/components/parameters/skip_dirty"
      responses:
        "200":
          description: Success
          content: {application/json: {schema: {$ref: "#/components/schemas/Ids"}}}
        default: {$ref: "#/components/responses/Refusal"}
  /v1/sandboxes/{id}/stop:
    parameters:
      - $ref: "#/components/parameters/id"
    post:
      operationId: stop
      x-call: stop
      summary: Stop a sandbox, keeping its files
      parameters:
        - $ref: "#/components/parameters/blocking"
        - $ref: "#/components/parameters/grace_ms"
        - $ref: "#/components/parameters/skip_dirty"
      responses:
        "200":
          description: Success
          content: {application/json: {schema: {$ref: "#/components/schemas/Ids"}}}
        default: {$ref: "#/components/responses/Refusal"}
  /v1/sandboxes/{id}/start:
    parameters:
      - $ref: "#/components/parameters/id"
    post:
      operationId: start
      x-call: start
      summary: Start a stopped sandbox
      responses:
        "200":
          description: Success
          content: {application/json: {schema: {$ref: "#/components/schemas/Sandbox"}}}
        default: {$ref: "#/components/responses/Refusal"}
  /v1/sandboxes/{id}/policy:
    parameters:
      - $ref: "#/components/parameters/id"
    put:
      operationId: set_policy
      x-call: set_policy
      summary: Change its policies
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/PolicyRequest"}}}
      responses:
        "200":
          description: Success
          content: {application/json: {schema: {$ref: "#/components/schemas/Sandbox"}}}
        default: {$ref: "#/components/responses/Refusal"}
  /v1/sandboxes/{id}/exec:
    parameters:
      - $ref: "#/components/parameters/id"
    post:
      operationId: exec
      x-call: exec
      summary: Run a command
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Command"}}}
      responses:
        "200": {$ref: "#/components/responses/Command"}
        default: {$ref: "#/components/responses/Refusal"}
  /v1/sandboxes/{id}/processes:
    parameters:
      - $ref: "#/components/parameters/id"
    get:
      operationId: processes
      x-call: processes
      summary: List its processes
      responses:
        "200":
          description: Success
          content: {application/json: {schema: {$ref: "#/components/schemas/ProcessList"}}}
        default: {$ref: "#/components/responses/Refusal"}
  /v1/sandboxes/{id}/processes/{process}/input:
    parameters:
      - $ref: "#/components/parameters/id"
      - $ref: "#/components/parameters/process"
    post:
      operationId: input
      x-call: input
      summary: Give input to a named command
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Input"}}}
      responses:
        "200":
          description: Success
          content: {application/json: {schema: {$ref: "#/components/schemas/Empty"}}}
        default: {$ref: "#/components/responses/Refusal"}
  /v1/sandboxes/{id}/processes/{process}/signal:
    parameters:
      - $ref: "#/components/parameters/id"
      - $ref: "#/components/parameters/process"
    post:
      operationId: signal
      x-call: signal
      summary: Signal a named command's process group
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Signal"}}}
      responses:
        "200":
          description: Success
          content: {application/json: {schema: {$ref: "#/components/schemas/Empty"}}}
        default: {$ref: "#/components/responses/Refusal"}
  /v1/sandboxes/{id}/processes/{process}/resize:
    parameters:
      - $ref: "#/components/parameters/id"
      - $ref: "#/components/parameters/process"
    post:
      operationId: resize
      x-call: resize
      summary: Resize a named command's terminal
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Size"}}}
      responses:
        "200":
          description: Success
          content: {application/json: {schema: {$ref: "#/components/schemas/Empty"}}}
        default: {$ref: "#/components/responses/Refusal"}
  /v1/sandboxes/{id}/file:
    parameters:
      - $ref: "#/components/parameters/id"
      - $ref: "#/components/parameters/path"
    get:
      operationId: read
      x-call: read
      summary: Read a file
      responses:
        "200": {$ref: "#/components/responses/Bytes"}
        default: {$ref: "#/components/responses/Refusal"}
    put:
      operationId: write
      x-call: write
      summary: Replace a file whole, making its parents
      parameters:
        - $ref: "#/components/parameters/mode"
      requestBody: {$ref: "#/components/requestBodies/Bytes"}
      responses:
        "200":
          description: Success
          content: {application/json: {schema: {$ref: "#/components/schemas/Empty"}}}
        default: {$ref: "#/components/responses/Refusal"}
  /v1/sandboxes/{id}/archive:
    parameters:
      - $ref: "#/components/parameters/id"
      - $ref: "#/components/parameters/path"
    get:
      operationId: pack
      x-call: pack
      summary: Read a file or tree as tar
      responses:
        "200": {$ref: "#/components/responses/Tar"}
        default: {$ref: "#/components/responses/Refusal"}
    put:
      operationId: unpack
      x-call: unpack
      summary: Unpack a tar, placed as by cp -r
      requestBody: {$ref: "#/components/requestBodies/Tar"}
      responses:
        "200":
          description: Success
          content: {application/json: {schema: {$ref: "#/components/schemas/Empty"}}}
        default: {$ref: "#/components/responses/Refusal"}
  /v1/sandboxes/{id}/logs:
    parameters:
      - $ref: "#/components/parameters/id"
    get:
      operationId: logs
      x-call: logs
      summary: What its own command printed
      parameters:
        - $ref: "#/components/parameters/follow"
      responses:
        "200": {$ref: "#/components/responses/Bytes"}
        default: {$ref: "#/components/responses/Refusal"}
  /v1/outbox:
    get:
      operationId: outbox
      x-call: outbox
      summary: What has changed and is not yet acknowledged
      responses:
        "200":
          description: Success
          content: {application/json: {schema: {$ref: "#/components/schemas/Outbox"}}}
        default: {$ref: "#/components/responses/Refusal"}
  /v1/outbox/acknowledge:
    post:
      operationId: acknowledge
      x-call: acknowledge
      summary: Acknowledge changes and receipts
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Acknowledgement"}}}
      responses:
        "200":
          description: Success
          content: {application/json: {schema: {$ref: "#/components/schemas/Empty"}}}
        default: {$ref: "#/components/responses/Refusal"}
components:
  parameters:
    id: {name: id, in: path, required: true, schema: {type: string}, description: An id or a uid}
    name: {name: name, in: path, required: true, schema: {type: string}}
    process: {name: process, in: path, required: true, schema: {type: string}}
    path: {name: path, in: query, required: true, schema: {type: string}}
    mode: {name: mode, in: query, schema: {type: string, pattern: "^[0-7]+$"}}
    template: {name: template, in: query, schema: {type: string}}
    clones: {name: clones, in: query, schema: {type: boolean}}
    force: {name: force, in: query, schema: {type: boolean}}
    follow: {name: follow, in: query, schema: {type: boolean}}
    blocking: {name: blocking, in: query, schema: {type: boolean, default: true}}
    skip_dirty: {name: skip_dirty, in: query, schema: {type: boolean}}
    grace_ms: {name: grace_ms, in: query, schema: {type: integer}}
  requestBodies:
    Bytes:
      content: {application/octet-stream: {schema: {type: string, format: binary}}}
    Tar:
      content: {application/x-tar: {schema: {type: string, format: binary}}}
  responses:
    Bytes:
      description: The bytes
      content: {application/octet-stream: {schema: {type: string, format: binary}}}
    Tar:
      description: The archive
      content: {application/x-tar: {schema: {type: string, format: binary}}}
    Command:
      description: >-
        One object, or if Accept asks for it one a line: {"started": true}, then output, and last the
        result or a refusal.
      content:
        application/json: {schema: {$ref: "#/components/schemas/Outcome"}}
        application/x-ndjson: {schema: {anyOf: [{$ref: "#/components/schemas/Outcome"},
                                                {$ref: "#/components/schemas/Refusal"}]}}
    Refusal:
      description: A refusal, with the HTTP code that gRPC's status has
      content: {application/json: {schema: {$ref: "#/components/schemas/Refusal"}}}
  schemas:
    Empty: {type: object}
    Refusal:
      type: object
      required: [error]
      properties:
        error:
          type: object
          required: [status, message, metadata]
          properties:
            status:
              type: string
              enum: [INVALID_ARGUMENT, DEADLINE_EXCEEDED, NOT_FOUND, ALREADY_EXISTS, PERMISSION_DENIED,
                     RESOURCE_EXHAUSTED, FAILED_PRECONDITION, ABORTED, UNIMPLEMENTED, INTERNAL,
                     UNAVAILABLE, UNAUTHENTICATED]
            message: {type: string}
            metadata: {type: object}
    Runtime: {type: string, enum: [native, crun, runc, runsc]}
    Amount:
      description: As in a spec, such as 2, 500m, 1GiB or 10m
      oneOf: [{type: string}, {type: number}]
    Network:
      oneOf:
        - {type: string, enum: [none, internet]}
        - {type: object, required: [allow], properties: {allow: {type: array, items: {type: string}}}}
    Settings:
      type: object
      description: network, idle_timeout and ttl belong only in a template's defaults
      properties:
        command: {oneOf: [{type: string}, {type: array, items: {type: string}}]}
        env: {type: object}
        workdir: {type: string}
        restart: {type: string, enum: [never, on-failure, always]}
        cpus: {$ref: "#/components/schemas/Amount"}
        memory: {$ref: "#/components/schemas/Amount"}
        pids: {$ref: "#/components/schemas/Amount"}
        disk: {$ref: "#/components/schemas/Amount"}
        gpus: {$ref: "#/components/schemas/Amount"}
        mounts:
          type: array
          items:
            type: object
            required: [source, dest]
            properties: {source: {type: string}, dest: {type: string}, writable: {type: boolean}}
        network: {$ref: "#/components/schemas/Network"}
        idle_timeout: {$ref: "#/components/schemas/Amount"}
        ttl: {$ref: "#/components/schemas/Amount"}
    Authority: {type: string, enum: [local, cluster]}
    NetworkPolicy:
      type: object
      required: [authority]
      properties:
        authority: {$ref: "#/components/schemas/Authority"}
        network: {$ref: "#/components/schemas/Network"}
    LifecyclePolicy:
      type: object
      required: [authority]
      properties:
        authority: {$ref: "#/components/schemas/Authority"}
        idle_timeout: {$ref: "#/components/schemas/Amount"}
        ttl: {$ref: "#/components/schemas/Amount"}
        fingerprint: {type: string, readOnly: true}
    PolicyRequest:
      type: object
      properties:
        network_policy: {$ref: "#/components/schemas/NetworkPolicy"}
        lifecycle_policy: {$ref: "#/components/schemas/LifecyclePolicy"}
        declared: {type: object, description: Only stored and echoed}
    Owner: {type: string, enum: [user, controller, template_manager]}
    CreateRequest:
      allOf:
        - {$ref: "#/components/schemas/PolicyRequest"}
        - type: object
          required: [template]
          properties:
            template: {type: string}
            id: {type: string, pattern: "^[A-Za-z0-9_-]{1,64}$"}
            boot: {type: string, enum: [auto, pool, cold], default: auto}
            owner: {$ref: "#/components/schemas/Owner"}
            settings: {$ref: "#/components/schemas/Settings"}
            ephemeral: {type: boolean, description: The next agent deletes it}
            skip_dirty: {type: boolean}
    Sandbox:
      allOf:
        - {$ref: "#/components/schemas/PolicyRequest"}
        - type: object
          required: [id, uid, template, state]
          properties:
            id: {type: string}
            uid: {type: string}
            template: {type: string}
            template_version: {type: string}
            state:
              type: string
              enum: [warming, warm, starting, running, stopping, stopped, deleting, quarantined]
            owner: {$ref: "#/components/schemas/Owner"}
            boot: {type: string, enum: [pool, cold]}
            version: {type: integer, format: int64}
            created_ms: {type: integer, format: int64}
            settings: {$ref: "#/components/schemas/Settings"}
            gpus: {type: array, items: {}}
            stop_reason: {type: string, enum: [manual, idle, exited, lost]}
            exit_status: {type: integer}
            failure: {type: string}
    Receipt:
      type: object
      properties:
        uid: {type: string}
        id: {type: string}
        declared: {type: object}
        reason: {type: string}
        time_ms: {type: integer, format: int64}
    SandboxList:
      type: object
      properties:
        sandboxes: {type: array, items: {$ref: "#/components/schemas/Sandbox"}}
        epoch: {type: string}
        receipts: {type: array, items: {$ref: "#/components/schemas/Receipt"}}
    Selection:
      type: object
      properties:
        ids: {type: array, items: {type: string}}
        template: {type: string}
        all: {type: boolean, description: Needed when there is neither ids nor a template}
        blocking: {type: boolean, default: true}
        grace_ms: {type: integer}
        skip_dirty: {type: boolean}
    Ids:
      type: object
      properties:
        ids: {type: array, items: {type: string}}
    Size:
      type: object
      required: [rows, columns]
      properties:
        rows: {type: integer, minimum: 1, maximum: 65535}
        columns: {type: integer, minimum: 1, maximum: 65535}
    Command:
      type: object
      description: Has either argv or script
      properties:
        argv: {type: array, items: {type: string}}
        script: {type: string}
        env: {type: object, additionalProperties: {type: string}}
        workdir: {type: string}
        input: {type: string}
        input_base64: {type: string, format: byte}
        terminal: {$ref: "#/components/schemas/Size"}
        timeout_ms: {type: integer, format: int64}
        process: {type: string, maxLength: 64}
    RunRequest:
      allOf:
        - {$ref: "#/components/schemas/CreateRequest"}
        - {$ref: "#/components/schemas/Command"}
    Outcome:
      type: object
      properties:
        started: {type: boolean}
        status: {type: integer}
        timed_out: {type: boolean}
        stdout: {type: string}
        stdout_base64: {type: string, format: byte}
        stdout_truncated: {type: boolean}
        stderr: {type: string}
        stderr_base64: {type: string, format: byte}
        stderr_truncated: {type: boolean}
        id: {type: string}
        boot: {type: string, enum: [pool, cold]}
        cleanup_failure: {type: string}
    Input:
      type: object
      properties:
        data: {type: string}
        data_base64: {type: string, format: byte}
        close: {type: boolean}
    Signal:
      type: object
      required: [signal]
      properties:
        signal: {type: integer, minimum: 1, maximum: 64}
    ProcessList:
      type: object
      properties:
        processes:
          type: array
          items:
            type: object
            properties: {pid: {type: integer}, parent: {type: integer}, command: {type: string}}
    Capacity:
      type: object
      properties: {total: {type: integer, format: int64}, free: {type: integer, format: int64}}
    NodeQuestion:
      type: object
      properties:
        runtime: {$ref: "#/components/schemas/Runtime"}
        settings: {$ref: "#/components/schemas/Settings"}
    Node:
      type: object
      properties:
        machine: {type: string}
        work: {type: string}
        cpus: {$ref: "#/components/schemas/Capacity"}
        memory: {$ref: "#/components/schemas/Capacity"}
        gpus: {$ref: "#/components/schemas/Capacity"}
        sandboxes: {type: integer}
        problem: {type: string}
    TemplateRequest:
      type: object
      properties:
        image: {type: string, description: "host, or a path on the node"}
        image_digest: {type: string}
        consume: {type: boolean}
        runtime: {$ref: "#/components/schemas/Runtime"}
        setup: {type: string}
        setup_network: {$ref: "#/components/schemas/Network"}
        pool: {type: integer}
        defaults: {$ref: "#/components/schemas/Settings"}
        digest: {type: string}
        retry: {type: boolean}
        wait_ms: {type: integer}
    Template:
      type: object
      properties:
        name: {type: string}
        digest: {type: string}
        version: {type: string}
        state: {type: string, enum: [building, ready, failed, deleting]}
        failure: {type: string}
        tail: {type: string}
        pool: {type: integer}
        warm: {type: integer}
        sandboxes: {type: integer}
        undeclared: {type: integer}
    TemplateList:
      type: object
      properties:
        templates: {type: array, items: {$ref: "#/components/schemas/Template"}}
    Entry:
      type: object
      required: [uid, version]
      properties:
        uid: {type: string}
        version: {type: integer, format: int64}
        sandbox: {$ref: "#/components/schemas/Sandbox"}
    Outbox:
      type: object
      properties:
        epoch: {type: string}
        entries: {type: array, items: {$ref: "#/components/schemas/Entry"}}
        receipts: {type: array, items: {$ref: "#/components/schemas/Receipt"}}
    Acknowledgement:
      type: object
      required: [epoch]
      properties:
        epoch: {type: string}
        entries: {type: array, items: {$ref: "#/components/schemas/Entry"}}
        receipts: {type: array, items: {type: string}}
