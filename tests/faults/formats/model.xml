<?xml version="1.0"?>
<net name="onnx_Frontend_IR" version="11">
	<layers>
		<layer id="0" name="input" type="Parameter" version="opset1">
			<data shape="?,2" element_type="f32" />
			<output>
				<port id="0" precision="FP32" names="input">
					<dim>-1</dim>
					<dim>2</dim>
				</port>
			</output>
		</layer>
		<layer id="1" name="0.weight" type="Const" version="opset1">
			<data element_type="f32" shape="2, 2" offset="0" size="16" />
			<output>
				<port id="0" precision="FP32" names="0.weight">
					<dim>2</dim>
					<dim>2</dim>
				</port>
			</output>
		</layer>
		<layer id="2" name="0#0/WithoutBiases" type="MatMul" version="opset1">
			<data transpose_a="false" transpose_b="true" />
			<input>
				<port id="0" precision="FP32">
					<dim>-1</dim>
					<dim>2</dim>
				</port>
				<port id="1" precision="FP32">
					<dim>2</dim>
					<dim>2</dim>
				</port>
			</input>
			<output>
				<port id="2" precision="FP32">
					<dim>-1</dim>
					<dim>2</dim>
				</port>
			</output>
		</layer>
		<layer id="3" name="Constant_2387" type="Const" version="opset1">
			<data element_type="f32" shape="1, 2" offset="16" size="8" />
			<output>
				<port id="0" precision="FP32">
					<dim>1</dim>
					<dim>2</dim>
				</port>
			</output>
		</layer>
		<layer id="4" name="0#0" type="Add" version="opset1">
			<data auto_broadcast="numpy" />
			<input>
				<port id="0" precision="FP32">
					<dim>-1</dim>
					<dim>2</dim>
				</port>
				<port id="1" precision="FP32">
					<dim>1</dim>
					<dim>2</dim>
				</port>
			</input>
			<output>
				<port id="2" precision="FP32" names="/0/Gemm_output_0">
					<dim>-1</dim>
					<dim>2</dim>
				</port>
			</output>
		</layer>
		<layer id="5" name="output" type="ReLU" version="opset1">
			<input>
				<port id="0" precision="FP32">
					<dim>-1</dim>
					<dim>2</dim>
				</port>
			</input>
			<output>
				<port id="1" precision="FP32" names="output">
					<dim>-1</dim>
					<dim>2</dim>
				</port>
			</output>
		</layer>
		<layer id="6" name="output/sink_port_0" type="Result" version="opset1" output_names="output">
			<input>
				<port id="0" precision="FP32">
					<dim>-1</dim>
					<dim>2</dim>
				</port>
			</input>
		</layer>
	</layers>
	<edges>
		<edge from-layer="0" from-port="0" to-layer="2" to-port="0" />
		<edge from-layer="1" from-port="0" to-layer="2" to-port="1" />
		<edge from-layer="2" from-port="2" to-layer="4" to-port="0" />
		<edge from-layer="3" from-port="0" to-layer="4" to-port="1" />
		<edge from-layer="4" from-port="2" to-layer="5" to-port="0" />
		<edge from-layer="5" from-port="1" to-layer="6" to-port="0" />
	</edges>
	<rt_info>
		<info name="OpenVINO Runtime" value="2026.5.1-23908-ab249a03430-releases/2026/5.1" />
		<Runtime_version value="2026.5.1-23908-ab249a03430-releases/2026/5.1" />
		<conversion_parameters>
			<is_python_object value="False" />
		</conversion_parameters>
		<framework>
			<netslim value="{&quot;format&quot;: 1, &quot;outputs&quot;: &quot;output&quot;, &quot;keywords&quot;: {&quot;input&quot;: &quot;input&quot;}, &quot;constants&quot;: [], &quot;channels_last&quot;: [], &quot;axes&quot;: [{&quot;0&quot;: &quot;batch&quot;}], &quot;conditions&quot;: [], &quot;dynamic_int8&quot;: false, &quot;ranges&quot;: {}}" />
		</framework>
		<netslim value="{&quot;format&quot;: 1, &quot;outputs&quot;: &quot;output&quot;, &quot;keywords&quot;: {&quot;input&quot;: &quot;input&quot;}, &quot;constants&quot;: [], &quot;channels_last&quot;: [], &quot;axes&quot;: [{&quot;0&quot;: &quot;batch&quot;}], &quot;conditions&quot;: [], &quot;dynamic_int8&quot;: false, &quot;ranges&quot;: {}}" />
	</rt_info>
</net>
