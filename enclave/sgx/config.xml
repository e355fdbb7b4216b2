<EnclaveConfiguration>
  <ProdID>1</ProdID>
  <!-- Raise this with every release that mends a security fault. A lower version cannot open state sealed by a higher. -->
  <ISVSVN>1</ISVSVN>
  <!-- 64 MiB, all of it added before the enclave starts. It must equal HEAP_BYTES in the core. -->
  <HeapMaxSize>0x4000000</HeapMaxSize>
  <HeapInitSize>0x4000000</HeapInitSize>
  <HeapMinSize>0x4000000</HeapMinSize>
  <StackMaxSize>0x80000</StackMaxSize>
  <StackMinSize>0x80000</StackMinSize>
  <!-- One call at a time, from any thread of the host. -->
  <TCSNum>1</TCSNum>
  <TCSMaxNum>1</TCSMaxNum>
  <TCSMinPool>1</TCSMinPool>
  <TCSPolicy>1</TCSPolicy>
  <DisableDebug>1</DisableDebug>
  <MiscSelect>0</MiscSelect>
  <MiscMask>0xFFFFFFFF</MiscMask>
</EnclaveConfiguration>
