<?xml version="1.0" encoding="UTF-8"?>
<!-- TorchServe logs 15 lines a request. This keeps its warnings, and what handlers write. -->
<Configuration>
  <Appenders>
    <Console name="Console" target="SYSTEM_ERR">
      <PatternLayout pattern="%d{ISO8601} %p torchserve: %m%n%xEx{0}"/>
    </Console>
  </Appenders>
  <Loggers>
    <Logger name="ACCESS_LOG" level="off"/>
    <Logger name="io.netty.bootstrap" level="error"/>
    <Logger name="TS_METRICS" level="off"/>
    <Logger name="MODEL_METRICS" level="off"/>
    <!-- Tracebacks arrive here at INFO, and so does a line for each batch. -->
    <Logger name="MODEL_LOG" level="info">
      <RegexFilter onMatch="DENY" onMismatch="NEUTRAL"
        regex="(Backend received inference at|s_name_part0|Listening on|Successfully loaded|\[PID\]|Torch worker started|Python runtime|Connection accepted|model_name: |Frontend disconnected).*"/>
    </Logger>
    <Root level="warn">
      <AppenderRef ref="Console"/>
    </Root>
  </Loggers>
</Configuration>
